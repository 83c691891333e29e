"""What every judge gets, written once: a bound on calls, timeouts, retries, a cache and token counts.

A question ends in a parsed answer or in Ungraded. No failure becomes a value, and none is cached.
"""

import asyncio
import logging
import math
import random
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar, cast
from weakref import WeakValueDictionary

from tunewright.base.episodes import Message
from tunewright.base.errors import RunError, Ungraded
from tunewright.judging.cache import AnswerCache, default_folder, digest
from tunewright.judging.judge import Choice, ChoosingJudge, Judge, JudgeOptions, JudgeUnavailable, Reply

log = logging.getLogger(__name__)
T = TypeVar("T")
Answer = TypeVar("Answer", Reply, Choice)

# These options decide when and whether a call is made, and not what it answers.
PACING = {"concurrency", "timeout", "retries", "backoff", "max_wait", "max_calls", "cache", "cache_dir"}


class BadReply(Exception):
    """Raised by a parser. The message completes "the reply ...", and the judge is told it."""


@dataclass
class Usage:
    calls: int = 0
    retries: int = 0
    cached: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    uncounted: int = 0  # replies that came without token counts

    def __str__(self) -> str:
        text = f"{self.calls} calls ({self.retries} retries), {self.cached} answers from the cache, "
        text += f"{self.input_tokens:,} tokens in and {self.output_tokens:,} out"
        return text + (f", and {self.uncounted} replies without a count" if self.uncounted else "")


class JudgeClient:
    def __init__(self, name: str, judge: Judge, options: JudgeOptions) -> None:
        self.name = name
        self.judge = judge
        self.options = options
        self.chooses = isinstance(judge, ChoosingJudge)
        self.usage = Usage()
        self._identity = [name, getattr(judge, "identity", None), options.model_dump(exclude=PACING)]
        self._cache = AnswerCache((options.cache_dir or default_folder()) if options.cache else None)
        self._slots = asyncio.Semaphore(options.concurrency)
        self._asking: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def complete(self, messages: Sequence[Message]) -> Reply:
        """A whole reply, whatever it says."""
        return Reply(await self.ask(messages, str))

    async def ask(
        self,
        messages: Sequence[Message],
        parse: Callable[[str], T],
        salvage: Callable[[str], str] | None = None,
    ) -> T:
        """`parse` of the judge's reply. After a BadReply the judge is asked again, and told why.

        A cut-off reply is a bad one, unless `salvage` finds a usable part in it.
        """

        async def attempt(complaint: str | None) -> str:
            reply = await self._call(lambda: self.judge.complete(_with_complaint(messages, complaint)))
            if reply.finish == "refusal":
                raise Ungraded("the judge refused to answer")
            if reply.finish == "length":
                if salvage is not None and (usable := salvage(reply.text)):
                    return usable
                raise BadReply("was cut off at the token limit (judge.max_tokens)")
            return reply.text

        return await self._answer(list(messages), attempt, parse)

    async def choose(self, messages: Sequence[Message], options: Sequence[str]) -> list[float]:
        """The probability of each option. Only for a judge that `chooses`."""
        judge = cast(ChoosingJudge, self.judge)

        async def attempt(_complaint: str | None) -> list[float]:
            choice = await self._call(lambda: judge.choose(messages, options))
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

    def report(self) -> None:
        if self.usage.calls or self.usage.cached:
            log.info(f"Judge {self.name}: {self.usage}.")

    async def _answer(
        self, question: Any, attempt: Callable[[str | None], Awaitable[Any]], parse: Callable[[Any], T]
    ) -> T:
        key = digest([self._identity, question])
        # Equal questions take turns, so that all but the first find their answer in the cache.
        turn = self._asking.setdefault(key, asyncio.Lock()) if self.options.cache else asyncio.Lock()
        async with turn:
            if (kept := self._cache.get(key)) is not None:
                with suppress(BadReply, TypeError):
                    parsed = parse(kept)
                    self.usage.cached += 1
                    return parsed
            # The slot is held through the waits, so a rate limit slows everything down.
            async with self._slots:
                answer, parsed = await self._retry(attempt, parse)
                self._cache.put(key, answer)
            return parsed

    async def _retry(
        self, attempt: Callable[[str | None], Awaitable[Any]], parse: Callable[[Any], T]
    ) -> tuple[Any, T]:
        complaint, retry = None, 0
        while True:
            try:
                answer = await attempt(complaint)
                return answer, parse(answer)
            except BadReply as error:
                complaint = str(error)
                if retry == self.options.retries:
                    raise Ungraded(f"the judge's reply {error}") from None
            except JudgeUnavailable as error:
                if retry == self.options.retries:
                    raise
                await asyncio.sleep(self._wait(error, retry))
            retry += 1
            self.usage.retries += 1

    def _wait(self, error: JudgeUnavailable, retry: int) -> float:
        options = self.options
        if error.retry_after is None:
            return min(options.backoff * 2.0**retry * random.uniform(0.75, 1.25), options.max_wait)
        if error.retry_after > options.max_wait:
            raise JudgeUnavailable(f"{error}; it asks for a wait beyond judge.max_wait") from None
        return error.retry_after

    async def _call(self, call: Callable[[], Awaitable[Answer]]) -> Answer:
        usage, options = self.usage, self.options
        if options.max_calls is not None and usage.calls >= options.max_calls:
            raise RunError(
                f"The judge reached its cap of {options.max_calls} calls. Raise it with -o judge.max_calls=N."
            )
        usage.calls += 1
        try:
            async with asyncio.timeout(options.timeout):
                answer = await call()
        except TimeoutError:
            raise JudgeUnavailable("the judge timed out (judge.timeout)") from None
        usage.input_tokens += answer.input_tokens or 0
        usage.output_tokens += getattr(answer, "output_tokens", None) or 0
        usage.uncounted += answer.input_tokens is None
        return answer


def _with_complaint(messages: Sequence[Message], complaint: str | None) -> Sequence[Message]:
    """At temperature 0 the same question would get the same unusable reply."""
    if complaint is None:
        return messages
    note = f"\n\nYour last reply {complaint}. Answer again, briefly and in exactly the form asked for."
    return [*messages[:-1], {**messages[-1], "content": messages[-1]["content"] + note}]
