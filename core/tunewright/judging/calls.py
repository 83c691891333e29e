"""Calls to a judge: their timeout, their count, waiting out rate limits, and noticing a dead judge."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TypeVar

from tunewright.base.errors import RunError, TunewrightError, Ungraded
from tunewright.judging.backoff import Backoff
from tunewright.judging.judge import Choice, Judge, JudgeOptions, JudgeUnavailable, Reply

log = logging.getLogger(__name__)
Answer = TypeVar("Answer", Reply, Choice)

# At the default back-off these take about four minutes, which outlasts any per-minute limit.
MOST_RATE_LIMITS_IN_A_ROW = 10
# After this many failures in a row, on this many different questions, the judge gets the health check.
SUSPECT_FAILURES, SUSPECT_QUESTIONS = 8, 5
HEALTH_CHECK = [{"role": "user", "content": "Reply with the word OK."}]


@dataclass
class Usage:
    """The calls that a judge has received, and the tokens that they used."""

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


@dataclass(eq=False)
class Question:
    """One question, which may take several calls."""

    earlier_stop: TunewrightError | None  # an error from before it was asked, which does not end it


class Calls:
    """Makes every call to one judge.

    An error that no retry can cure ends all the questions that are open, without another call. A question
    that is asked afterwards is tried afresh, so that a long-lived program recovers when the judge does.
    """

    def __init__(self, judge: Judge, options: JudgeOptions) -> None:
        self.judge = judge
        self.options = options
        self.usage = Usage()
        self._backoff = Backoff(options)
        self._stop: TunewrightError | None = None
        self._failing: set[Question] = set()  # since the last answer
        self._was_rate_limited = False

    def new_question(self) -> Question:
        """What to pass to `make` for each call about one question."""
        return Question(self._stop)

    async def make(self, question: Question, call: Callable[[], Awaitable[Answer]]) -> Answer:
        """The result of `call`, which is repeated for as long as it meets a rate limit."""
        while True:
            async with self._backoff.turn():
                if self._stop is not None and self._stop is not question.earlier_stop:
                    raise self._stop
                try:
                    if (answer := await self._attempt(question, call)) is not None:
                        return answer
                except TunewrightError as error:
                    if not isinstance(error, Ungraded):
                        self._stop = error
                        self._backoff.skip_wait()
                    raise
            self.usage.retries += 1

    async def _attempt(self, question: Question, call: Callable[[], Awaitable[Answer]]) -> Answer | None:
        """The answer, or None after a rate limit."""
        try:
            return await self._send(call)
        except Ungraded as error:
            if not isinstance(error, JudgeUnavailable):
                self._backoff.rejected()
            else:
                self._backoff.unavailable(error)
                if error.rate_limited:
                    self._check_rate_limit(error)
                    return None
            self._failing.add(question)
            if self._backoff.failures >= SUSPECT_FAILURES and len(self._failing) >= SUSPECT_QUESTIONS:
                await self._check_health()
            raise

    def _check_rate_limit(self, error: JudgeUnavailable) -> None:
        if (wait := error.retry_after or 0) > self.options.max_wait:
            raise RunError(
                f"The judge asks for a wait of {wait:,.0f} seconds, which is beyond judge.max_wait: {error}. "
                "Try again later, or raise it with -o judge.max_wait=SECONDS."
            ) from None
        if self._backoff.rate_limits >= MOST_RATE_LIMITS_IN_A_ROW:
            raise RunError(
                f"The judge's rate limit does not lift: {error}. Try again later, or pick another judge."
            ) from None
        if not self._was_rate_limited:
            log.warning(f"The judge's rate limit was reached, so the run slows down: {error}.")
        self._was_rate_limited = True

    async def _check_health(self) -> None:
        """Tell a dead judge from a series of questions that it cannot take, such as very long ones."""
        self._failing.clear()
        try:
            await self._send(lambda: self.judge.complete(HEALTH_CHECK))
        except Ungraded as error:
            if not (isinstance(error, JudgeUnavailable) and error.rate_limited):
                raise RunError(
                    f"The judge has stopped answering: {error}. Check its server and its options."
                ) from None

    async def _send(self, call: Callable[[], Awaitable[Answer]]) -> Answer:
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
        self._backoff.answered()
        self._failing.clear()
        usage.input_tokens += answer.input_tokens or 0
        usage.output_tokens += getattr(answer, "output_tokens", None) or 0
        usage.uncounted += answer.input_tokens is None
        return answer
