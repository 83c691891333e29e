"""What every judge provider must do. The checks make a few real calls, so point it at a stand-in."""

import asyncio
import copy
import math
from collections.abc import Callable
from typing import Any

from tunewright.base.episodes import Message
from tunewright.host.registry import Registry
from tunewright.operations.keywords import open_context
from tunewright.providers.provider import ChoosingJudge, Judge, JudgeUnavailable, Reply

QUESTION: list[Message] = [
    {"role": "system", "content": "Answer yes or no."},
    {"role": "user", "content": 'Is "café" 🙂 {a word}?'},
]
OPTIONS = ("yes", "no", "maybe")


def check_judge(
    spec: str,
    *,
    start_outage: Callable[[], object] | None = None,
    registry: Registry | None = None,
    **settings: Any,
) -> None:
    """Raise AssertionError unless the judge PROVIDER:MODEL is sound. Keywords are the fields of `Settings`.

    `start_outage` should make the service fail as if overloaded. It is called before the last check.
    """
    with open_context(settings, "The settings", registry) as context:
        judge = context.judge(spec).provider
        context.wait(_check_replies(judge))
        if isinstance(judge, ChoosingJudge):
            context.wait(_check_choice(judge))
        if start_outage is not None:
            start_outage()
            context.wait(_check_outage(judge))


async def _check_replies(judge: Judge) -> None:
    messages = copy.deepcopy(QUESTION)
    replies = await asyncio.gather(*(judge.complete(messages) for _ in range(3)))
    assert messages == QUESTION, "The judge changed the messages, which a retry sends again."
    for reply in replies:
        assert isinstance(reply, Reply) and isinstance(reply.text, str), (
            f"{reply!r} is not a Reply with text."
        )
        assert reply.finish in ("stop", "length", "refusal"), (
            f"The finish {reply.finish!r} must be turned into stop, length or refusal."
        )
        for count in (reply.input_tokens, reply.output_tokens):
            assert count is None or (isinstance(count, int) and count >= 0), f"{count!r} is no token count."


async def _check_choice(judge: ChoosingJudge) -> None:
    values = (await judge.choose(QUESTION, OPTIONS)).probabilities
    assert len(values) == len(OPTIONS), "`choose` must give one probability for each option."
    assert min(values) >= 0 and math.isclose(sum(values), 1, abs_tol=1e-3), f"{values} do not add up to 1."


async def _check_outage(judge: Judge) -> None:
    try:
        outcome: object = await judge.complete(QUESTION)
    except JudgeUnavailable:
        return
    except Exception as error:
        outcome = error
    raise AssertionError(f"An outage gave {outcome!r}. Raise JudgeUnavailable, so that it is tried again.")
