"""A run's adapter plays its test examples in stock transformers and PEFT, with no constraint.

    python -m benchmarks.stock RUN [--max-tokens 24] [--dtype float32]

It prints twenty replies to read, and then the task's metric.
"""

import asyncio
from pathlib import Path
from statistics import fmean

import click
from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer

from tunewright import Context, Job, Settings
from tunewright.adapters.store import find_adapter
from tunewright.base.episodes import replies_in_brief
from tunewright.chat.model import ChatRequest, Completion, Sampling
from tunewright.play.player import Player
from tunewright.tuned.settings import trained_settings


class StockModel:
    def __init__(self, adapter: Path, base: str, dtype: str) -> None:
        self.name = base
        self.network = AutoPeftModelForCausalLM.from_pretrained(adapter, dtype=dtype)
        self.tokenizer = AutoTokenizer.from_pretrained(base, padding_side="left")
        self.waiting: list[tuple[ChatRequest, asyncio.Future[Completion]]] = []

    def add_adapter(self, name: str, source: str) -> None:
        raise NotImplementedError

    async def complete(self, request: ChatRequest) -> Completion:
        answer = asyncio.get_running_loop().create_future()
        self.waiting.append((request, answer))
        await asyncio.sleep(0.05)  # so that the other episodes join the batch
        if not answer.done():
            self.answer_waiting(request.sampling.max_tokens)
        return await answer

    def answer_waiting(self, max_tokens: int) -> None:
        waiting, self.waiting = self.waiting, []
        chats = [list(request.messages) for request, _ in waiting]
        inputs = self.tokenizer.apply_chat_template(
            chats, add_generation_prompt=True, padding=True, return_tensors="pt"
        )
        written = self.network.generate(**inputs, max_new_tokens=max_tokens, do_sample=False)
        replies = self.tokenizer.batch_decode(written[:, inputs["input_ids"].shape[1] :], True)
        for (_, answer), reply in zip(waiting, replies, strict=True):
            answer.set_result(Completion({"role": "assistant", "content": reply}, "stop"))


@click.command(help=__doc__)
@click.argument("run", type=Path)
@click.option("--max-tokens", default=24)
@click.option("--dtype", default="float32")
def main(run: Path, max_tokens: int, dtype: str) -> None:
    with Context(Settings(**trained_settings(run, {}))) as context:
        job, model = Job(context), StockModel(find_adapter(run), context.model_name(), dtype)
        player = Player(job.task, model, Sampling(max_tokens))
        episodes = [episode for [episode] in job.play(player, job.examples("test"), 0, concurrency=40)]
    for episode in episodes[:20]:
        click.echo(f"{episode.value:.2f} {replies_in_brief(episode)}")
    scores = [each.score.metrics[job.task.metric] for each in episodes if each.score]
    click.echo(f"{job.task.metric}: {fmean(scores):.3f}, with {len(scores)} of {len(episodes)} graded")


if __name__ == "__main__":
    main()
