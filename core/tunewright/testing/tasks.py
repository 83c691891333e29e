"""What every task must do. Scripted models play it, so no weights load."""

import asyncio
import copy
import json
from collections.abc import Callable, Sequence
from dataclasses import asdict
from itertools import combinations
from statistics import fmean
from typing import Any, get_args

from tunewright.base.episodes import Episode, Example, Message, Split
from tunewright.base.errors import InputError, Ungraded
from tunewright.chat.model import ChatRequest, Completion, Sampling
from tunewright.evaluate.results import headline
from tunewright.host.job import Job
from tunewright.host.registry import Registry
from tunewright.operations.keywords import open_context
from tunewright.play.player import Player
from tunewright.testing.fakes import ScriptedModel
from tunewright.testing.rewards import POOR_REPLIES

EXAMPLES = 4
MOST_MESSAGES = 5000
Script = Callable[[ChatRequest], str | Message]


def check_task(name: str, *, registry: Registry | None = None, **settings: Any) -> None:
    """Raise AssertionError unless the task is sound. Keywords are the fields of `Settings`."""
    with open_context({"task": name, **settings}, "The settings", registry) as context:
        job = Job(context)
        _check_splits(job, Job(context))
        job.prepare()
        examples = job.examples("test", EXAMPLES)
        untouched = copy.deepcopy(examples)
        poor = _check_poor_replies(job, examples)
        _check_outage(job, examples[0])
        _check_demonstrations(job, poor)
        for rule, scores in job.task.baselines(examples).items():
            assert len(scores) == len(examples), f"The baseline '{rule}' needs one score for each example."
        assert examples == untouched, "Playing changed an example, which other episodes share."


def play_task(
    name: str, script: Script, *, limit: int = 1, registry: Registry | None = None, **settings: Any
) -> list[Episode]:
    """Play `limit` test examples with a model that says `script(request)`, and return the graded episodes."""
    with open_context({"task": name, **settings}, "The settings", registry) as context:
        job = Job(context)
        job.prepare()
        return _play(job, job.examples("test", limit), script)


class _Interleaving(ScriptedModel):
    """Lets other episodes run before it replies, as a real model does."""

    async def complete(self, request: ChatRequest) -> Completion:
        assert len(request.messages) < MOST_MESSAGES, "An episode never ends. Give `play` a turn limit."
        await asyncio.sleep(0)
        self.requests.clear()  # those of a long episode would fill the memory
        return await super().complete(request)


def _play(job: Job, examples: Sequence[Example], script: Script) -> list[Episode]:
    player = Player(job.task, _Interleaving(script), Sampling(job.task.max_tokens))
    return [episode for [episode] in job.play(player, examples, job.settings.seed, baseline=lambda _: None)]


def _check_splits(job: Job, twin: Job) -> None:
    problems = {}
    for split in get_args(Split):
        try:
            examples = job.examples(split)
        except InputError as error:
            raise AssertionError(str(error)) from error
        assert examples == list(job.task.examples(split)) == twin.examples(split), (
            f"The {split} examples differ between calls. Draw them from a seeded generator."
        )
        for example in examples:
            _check_json([example.messages, example.row, example.slices], f"The example '{example.id}'")
        problems[split] = {example.prompt_key() for example in examples}
        problems[split] |= {example.cluster for example in examples if example.cluster}
    for first, second in combinations(problems, 2):
        shared = problems[first] & problems[second]
        assert not shared, f"The {first} and {second} splits share {len(shared)} problems."


def _check_poor_replies(job: Job, examples: Sequence[Example]) -> list[Episode]:
    for reply in POOR_REPLIES:
        [episode] = _play(job, examples[:1], _saying(reply))
        assert episode.score is not None and episode.value is not None, (
            f"The reply {reply[:40]!r} was left ungraded ({episode.score and episode.score.error}). "
            "Give a poor reply a low score."
        )
        tallied = job.task.shape and job.task.metric in job.task.shape.tallies()
        assert tallied or headline(episode, job.task.metric) is not None, (
            f"No reward reports the headline metric '{job.task.metric}' for the reply {reply[:40]!r}."
        )
        _check_json(episode.info, "`chat.info`")
    together = _play(job, [*examples, *examples], _saying("?"))
    apart = [_play(job, [example], _saying("?"))[0] for example in examples]
    assert list(map(asdict, together)) == list(map(asdict, apart * 2)), (
        "The same replies gave another episode. Keep an episode's state in `play`, not on the task, "
        "and seed its chance from the example or `chat.seed`."
    )
    return apart


def _check_outage(job: Job, example: Example) -> None:
    def fail(request: ChatRequest) -> str:
        raise Ungraded("the model is down")

    [episode] = _play(job, [example], fail)
    assert episode.value is None, "An outage of the model was scored. Let `Ungraded` pass through `play`."


def _check_demonstrations(job: Job, poor: Sequence[Episode]) -> None:
    gains = []
    for episode in poor:
        if (shown := job.task.demonstration(episode.example)) is not None and shown.messages:
            [played] = _play(job, [episode.example], _following(shown.messages))
            assert played.value is not None and episode.value is not None, "A demonstration was not graded."
            gains.append(played.value - episode.value)
    assert not gains or fmean(gains) > 0, "The demonstrations earn no more reward than the reply '?' does."


def _saying(reply: str) -> Script:
    return lambda request: reply


def _following(messages: Sequence[Message]) -> Script:
    replies = [message for message in messages if message["role"] == "assistant"]

    def script(request: ChatRequest) -> str | Message:
        turn = sum(message["role"] == "assistant" for message in request.messages)
        return dict(replies[turn]) if turn < len(replies) else ""

    return script


def _check_json(value: Any, what: str) -> None:
    try:
        json.dumps(value, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise AssertionError(f"{what} is saved with each episode, so it must be JSON: {error}.") from error
