"""The base model and an adapter on should-respond rows, beside `generate`. Loading is not timed."""

import time
from typing import Any

from benchmarks.floor import beside_floor
from benchmarks.measure import Result, Setup, alone, count_same_answers
from benchmarks.peer import batched_generate, load_network
from tunewright import Context, Job, Settings
from tunewright.base.process import map_bounded
from tunewright.chat.model import Sampling
from tunewright.chat.template import load_template
from tunewright.play.player import Player
from tunewright_tasks.should_respond.rows import END

MAX_TOKENS = 24


def open_job(setup: Setup) -> Job:
    options = setup.backend_options() | {"test_rows": setup.rows}
    return Job(Context(Settings(task="should-respond", model=setup.model, backend="torch", options=options)))


def ours(setup: Setup) -> Result:
    job = open_job(setup)
    examples, model, answers = job.examples("test"), job.context.load_model(), []
    model.add_adapter("tuned", str(setup.adapter))
    started = time.perf_counter()
    for adapter in (None, "tuned"):
        player = Player(job.task, model, Sampling(MAX_TOKENS), adapter)
        episodes = job.context.wait(map_bounded(lambda e, player=player: player.play(e, 0), examples, 64))
        answers += [episode.completion for episode in episodes]
    return {"seconds": time.perf_counter() - started, "answers": answers}


def generate(setup: Setup, batch_size: int) -> Result:
    from peft import PeftModel

    template, network = load_template(setup.model), load_network(setup)
    prompts = [template.prompt(example.messages)[0] for example in open_job(setup).examples("test")]

    def finished(input_ids: Any, scores: Any) -> Any:
        # Far cheaper than `stop_strings`, which reads the whole vocabulary on every call.
        tails = template.tokenizer.batch_decode(input_ids[:, -4:])
        return input_ids.new_tensor([END in tail for tail in tails]).bool()

    def answer(model: Any) -> tuple[list[str], float]:
        started = time.perf_counter()
        said = batched_generate(
            model, template, prompts, batch_size, max_new_tokens=MAX_TOKENS, stopping_criteria=[finished]
        )
        return said, time.perf_counter() - started

    base, base_seconds = answer(network)
    tuned, seconds = answer(PeftModel.from_pretrained(network, setup.adapter / "adapter").merge_and_unload())
    return {"seconds": base_seconds + seconds, "answers": base + tuned}


def compare(setup: Setup) -> dict[str, Result]:
    return count_same_answers(
        {
            "tunewright": alone(beside_floor, ours, setup),
            "generate, one at a time": alone(generate, setup, 1),
            "generate, 32 at a time": alone(generate, setup, 32),
        }
    )
