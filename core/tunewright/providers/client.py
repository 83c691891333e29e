"""The one client of other models: its timeout, retries, rate limits, counts, and noticing a dead server."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from tunewright.base.errors import RunError, TunewrightError, Ungraded
from tunewright.chat.constraints import JsonSchema, constraint_instructions
from tunewright.chat.openai import plain_message
from tunewright.providers.backoff import Backoff
from tunewright.providers.http import HttpProvider
from tunewright.providers.provider import ChatProvider, Choice, Judge, JudgeOptions, JudgeUnavailable, Reply

log = logging.getLogger(__name__)
Answer = TypeVar("Answer", Reply, Choice, "Forwarded")

# At the default back-off these take about four minutes, which outlasts any per-minute limit.
MOST_RATE_LIMITS_IN_A_ROW = 10
# After this many failures in a row, on this many different questions, the server gets the health check.
SUSPECT_FAILURES, SUSPECT_QUESTIONS = 8, 5
HEALTH_CHECK = [{"role": "user", "content": "Reply with the word OK."}]
CALLERS_STATUSES = (200, 400, 413, 422, 429)  # the sender of a forwarded request deals with these


@dataclass(frozen=True)
class Forwarded:
    """The HTTP response to a forwarded request. Whoever reads it adds its tokens to the `Usage`."""

    response: Any
    input_tokens: int = 0


@dataclass
class Usage:
    """The calls that a model has received, and the tokens that they used."""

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
    retries: int = 0


class ProviderClient:
    """Makes every call to one model. `context.provider()` returns one.

    It raises Ungraded when one question fails, and RunError or InputError when every question will. Those
    end all the questions that are open, without another call. A question that is asked afterwards is tried
    afresh, so that a long-lived program recovers when the server does.
    """

    def __init__(self, name: str, provider: Judge, options: JudgeOptions, usage: Usage | None = None) -> None:
        self.name = name
        self.provider = provider
        self.options = options
        self.usage = usage or Usage()
        self._role = options.role.name
        # A slot is held through the retries, so that open questions finish before new ones start.
        self._slots = asyncio.Semaphore(options.concurrency)
        self._backoff = Backoff(options)
        self._stop: TunewrightError | None = None
        self._failing: set[Question] = set()  # since the last answer
        self._was_rate_limited = False

    async def send(self, request: Mapping[str, Any]) -> Reply:
        """The reply to a body of OpenAI's chat API, which is sent word for word and never cached.

        A provider that takes only messages is told a schema in words, and cannot be given tools.
        """
        question = Question(self._stop)
        async with self._slots:
            return await self._call(question, lambda: self._deliver(request))

    async def forward(self, body: dict[str, Any]) -> Any:
        """The HTTP response to a body of OpenAI's chat API, to which nothing is added. Close it after use."""

        async def call() -> Forwarded:
            assert isinstance(self.provider, HttpProvider)
            response = await self.provider.post(body)
            if response.status_code != 200:
                await response.aread()
            if response.status_code not in CALLERS_STATUSES:
                raise self.provider.error(response)
            return Forwarded(response)

        return (await self._call(Question(self._stop), call)).response

    def report(self) -> None:
        """Log the calls and tokens used so far."""
        if self.usage.calls or self.usage.cached:
            log.info(f"{self._role.capitalize()} {self.name}: {self.usage}.")

    async def _deliver(self, request: Mapping[str, Any]) -> Reply:
        if isinstance(self.provider, ChatProvider):
            return await self.provider.send(request)
        if request.get("tools"):
            raise Ungraded(f"the {self._role} {self.name} takes no tools")
        messages = list(map(plain_message, request["messages"]))
        if form := (request.get("response_format") or {}).get("json_schema"):
            messages[-1]["content"] += f"\n\n{constraint_instructions(JsonSchema(form['schema']))}"
        return await self.provider.complete(messages)

    async def _call(self, question: Question, call: Callable[[], Awaitable[Answer]]) -> Answer:
        """The result of `call`. It is repeated through a rate limit, and a few times after an outage."""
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
        """The answer, or None if the call should be made again."""
        try:
            return await self._counted(call)
        except JudgeUnavailable as error:
            self._backoff.unavailable(error)
            self._check_wait(error)
            if not error.rate_limited:
                await self._note_failure(question)
                if question.retries == self.options.retries:
                    raise
                question.retries += 1
            return None
        except Ungraded:
            self._backoff.rejected()
            await self._note_failure(question)
            raise

    def _check_wait(self, error: JudgeUnavailable) -> None:
        role = self._role
        if (wait := error.retry_after or 0) > self.options.max_wait:
            raise RunError(
                f"The {role} asks for a wait of {wait:,.0f} seconds, which is beyond {role}.max_wait: "
                f"{error}. Try again later, or raise it with -o {role}.max_wait=SECONDS."
            ) from None
        if self._backoff.rate_limits >= MOST_RATE_LIMITS_IN_A_ROW:
            raise RunError(
                f"The {role}'s rate limit does not lift: {error}. Try again later, or pick another {role}."
            ) from None
        if error.rate_limited and not self._was_rate_limited:
            log.warning(f"The {role}'s rate limit was reached, so the work slows down: {error}.")
            self._was_rate_limited = True

    async def _note_failure(self, question: Question) -> None:
        """Tell a dead server from a series of questions that it cannot take, such as very long ones."""
        self._failing.add(question)
        if self._backoff.failures < SUSPECT_FAILURES or len(self._failing) < SUSPECT_QUESTIONS:
            return
        self._failing.clear()
        try:
            await self._counted(lambda: self.provider.complete(HEALTH_CHECK))
        except Ungraded as error:
            if not (isinstance(error, JudgeUnavailable) and error.rate_limited):
                raise RunError(
                    f"The {self._role} has stopped answering: {error}. Check its server and its options."
                ) from None

    async def _counted(self, call: Callable[[], Awaitable[Answer]]) -> Answer:
        usage, cap, role = self.usage, self.options.max_calls, self._role
        if cap is not None and usage.calls >= cap:
            raise RunError(f"The {role} reached its cap of {cap} calls. Raise it with -o {role}.max_calls=N.")
        usage.calls += 1
        try:
            async with asyncio.timeout(self.options.timeout):
                answer = await call()
        except TimeoutError:
            raise JudgeUnavailable(f"the {role} timed out ({role}.timeout)") from None
        self._backoff.answered()
        self._failing.clear()
        usage.input_tokens += answer.input_tokens or 0
        usage.output_tokens += getattr(answer, "output_tokens", None) or 0
        usage.uncounted += answer.input_tokens is None
        return answer
