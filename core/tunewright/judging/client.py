"""The client through which every judge is asked. It adds a cache and the parsing of replies.

A question ends in a parsed answer or in an error. No failure becomes a value, and none is cached.
"""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar, cast
from weakref import WeakValueDictionary

from tunewright.base.cache import AnswerCache, cache_folder, digest
from tunewright.base.episodes import Message
from tunewright.base.errors import RunError, Ungraded
from tunewright.chat.model import ContextFull
from tunewright.providers.client import ProviderClient, Question
from tunewright.providers.provider import (
    CallOptions,
    ChoosingJudge,
    Judge,
    JudgeOptions,
    JudgeUnavailable,
    ReasoningJudge,
    Reply,
)

log = logging.getLogger(__name__)
T = TypeVar("T")
Attempt = Callable[[Question, str | None], Awaitable[Any]]  # is told what was wrong with the last reply

# These options decide when and whether a call is made, and not what it answers.
PACING = {*CallOptions.model_fields, "cache", "cache_dir"}
# A judge that answers, but leaves this many questions in a row ungraded, is unfit for the job.
FAILURES_IN_A_ROW = 50
# The token limits that are tried after a reply is cut off. Anthropic's SDK takes no more without streaming.
LARGER_LIMITS = (8192, 20_000)


class BadReply(Exception):
    """Raised by a parser. The message completes "the reply ...", and the judge is told it."""


class JudgeClient(ProviderClient):
    """A judge with its cache, retries, shared back-off and token counts. `context.judge()` returns one."""

    def __init__(self, name: str, judge: Judge, options: JudgeOptions) -> None:
        super().__init__(name, judge, options)
        self.chooses = isinstance(judge, ChoosingJudge)
        # Stored replies were keyed without an effort that is not set.
        settings = {
            k: v for k, v in options.model_dump(exclude=PACING).items() if v or k != "reasoning_effort"
        }
        self._identity = [name, getattr(judge, "identity", None), settings]
        self._cache = AnswerCache((options.cache_dir or cache_folder("judges")) if options.cache else None)
        self._asking: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._failures = 0
        may_grow = isinstance(judge, ReasoningJudge) and "max_tokens" not in options.model_fields_set
        self._larger_limits = [limit for limit in LARGER_LIMITS if may_grow and limit > options.max_tokens]
        self._limit: int | None = None  # the larger limit that this judge has been found to need

    async def complete(self, messages: Sequence[Message]) -> Reply:
        """The judge's whole reply, whatever it says."""
        return Reply(await self.ask(messages, str))

    async def ask(
        self,
        messages: Sequence[Message],
        parse: Callable[[str], T],
        salvage: Callable[[str], str] | None = None,
    ) -> T:
        """`parse` of the judge's reply. After a BadReply the judge is asked again, and told why.

        A reply that was cut off is asked for again, with a larger token limit where that is allowed,
        unless `salvage` finds a usable part in it.
        """
        limit: int | None = None

        async def attempt(question: Question, complaint: str | None) -> str:
            nonlocal limit
            reply = await self._complete(question, _with_complaint(messages, complaint), limit or self._limit)
            if reply.finish == "refusal":
                raise Ungraded("the judge refused to answer")
            if reply.finish == "length":
                if salvage is not None and (usable := salvage(reply.text)):
                    return usable
                limit = next((n for n in self._larger_limits if n > (limit or self._limit or 0)), limit)
                raise BadReply("was cut off at the token limit (judge.max_tokens)")
            return reply.text

        return await self._answer(list(messages), attempt, parse)

    async def choose(self, messages: Sequence[Message], options: Sequence[str]) -> list[float]:
        """The probability of each option. Only a judge whose `chooses` is true can be asked this."""
        judge = cast(ChoosingJudge, self.provider)

        async def attempt(question: Question, _complaint: str | None) -> list[float]:
            choice = await self._call(question, partial(judge.choose, messages, options))
            return [float(probability) for probability in choice.probabilities]

        def check(values: list[float]) -> list[float]:
            if (
                len(values) != len(options)
                or min(values) < 0
                or not math.isclose(sum(values), 1, abs_tol=1e-3)
            ):
                raise BadReply("held no probability for each allowed answer")
            return values

        return await self._answer([list(messages), list(options)], attempt, check)

    async def _complete(self, question: Question, messages: Sequence[Message], limit: int | None) -> Reply:
        if limit is not None:
            judge = cast(ReasoningJudge, self.provider)
            try:
                reply = await self._call(question, partial(judge.complete_within, messages, limit))
            except JudgeUnavailable:
                raise
            except Ungraded:  # the model's context, or the account's plan, may not allow that many tokens
                pass
            else:
                if reply.finish == "stop" and limit > (self._limit or 0):
                    log.info(f"The judge needs room to reason, so its replies may now take {limit:,} tokens.")
                    self._limit = limit
                return reply
        return await self._call(question, partial(self.provider.complete, messages))

    async def _answer(self, asked: Any, attempt: Attempt, parse: Callable[[Any], T]) -> T:
        key, question = digest([self._identity, asked]), Question(self._stop)
        # Equal questions take turns, so that all but the first find their answer in the cache.
        turn = self._asking.setdefault(key, asyncio.Lock()) if self.options.cache else asyncio.Lock()
        async with turn:
            if (kept := self._cache.get(key)) is not None:
                with suppress(BadReply, TypeError):
                    parsed = parse(kept)
                    self.usage.cached += 1
                    return parsed
            async with self._slots:
                try:
                    answer, parsed = await self._retry(question, attempt, parse)
                except Ungraded as error:
                    self._count_failure(error)
                    raise
            self._failures = 0
            self._cache.put(key, answer)
            return parsed

    async def _retry(self, question: Question, attempt: Attempt, parse: Callable[[Any], T]) -> tuple[Any, T]:
        complaint = None
        while True:
            try:
                answer = await attempt(question, complaint)
                return answer, parse(answer)
            except BadReply as error:
                complaint = str(error)
                if question.retries == self.options.retries:
                    raise Ungraded(f"the judge's reply {error}") from None
            except ContextFull as error:  # a task would take it for the end of its own model's context
                raise Ungraded(str(error)) from None
            question.retries += 1
            self.usage.retries += 1

    def _count_failure(self, error: Ungraded) -> None:
        self._failures += 1
        if self._failures >= FAILURES_IN_A_ROW:
            raise RunError(
                f"{FAILURES_IN_A_ROW} questions in a row failed: {error}. Fix that, or pick another judge."
            ) from None


def _with_complaint(messages: Sequence[Message], complaint: str | None) -> Sequence[Message]:
    """Add what was wrong with the last reply. At temperature 0 the same question would get it again."""
    if complaint is None:
        return messages
    note = f"\n\nYour last reply {complaint}. Answer again, briefly and in exactly the form asked for."
    return [*messages[:-1], {**messages[-1], "content": messages[-1]["content"] + note}]
