"""What a provider of models offers, and its options. It makes one call; the client retries and counts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Protocol, runtime_checkable

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from tunewright.base.episodes import Message
from tunewright.base.errors import Ungraded
from tunewright.base.options import Options


@dataclass(frozen=True)
class Reply:
    """A model's reply to one call. The token counts are None where the provider gives none."""

    text: str
    finish: Literal["stop", "length", "refusal"] = "stop"
    input_tokens: int | None = None
    output_tokens: int | None = None
    tool_calls: Sequence[tuple[str, str]] = ()  # each tool's name, and its arguments as JSON text

    def message(self, call_prefix: str = "call") -> Message:
        """The reply as an assistant's message. Its calls get ids that begin with `call_prefix`."""
        calls = [
            {
                "id": f"{call_prefix}{index:02}",
                "type": "function",
                "function": {"name": name, "arguments": text},
            }
            for index, (name, text) in enumerate(self.tool_calls)
        ]
        return {"role": "assistant", "content": self.text} | ({"tool_calls": calls} if calls else {})


@dataclass(frozen=True)
class Choice:
    """How likely a judge finds each of the answers that it was offered."""

    probabilities: Sequence[float]  # one for each option, in order; they add up to 1
    input_tokens: int | None = None


class JudgeUnavailable(Ungraded):
    """A failure that may pass: a rate limit, a server error, a lost connection.

    `retry_after` is the wait in seconds that the server asked for. A rate limit is waited out, and spends
    none of the question's retries. Unless `rate_limited` is given, a failure with a wait counts as one.
    """

    def __init__(
        self, message: str, retry_after: float | None = None, *, rate_limited: bool | None = None
    ) -> None:
        super().__init__(message)
        self.retry_after = retry_after
        self.rate_limited = retry_after is not None if rate_limited is None else rate_limited


class Judge(Protocol):
    """A provider of models, for a judge or any other role.

    It may also set `identity`: a text, such as its URL, that keeps its cached replies apart from others'.
    """

    async def complete(self, messages: Sequence[Message]) -> Reply:
        """Make one call, and never retry it.

        Raises JudgeUnavailable if the same call may work later, Ungraded if this call never will,
        and InputError or RunError if no call will, as with a wrong key or an account without credit.
        """


@runtime_checkable
class ChoosingJudge(Protocol):
    """A judge that can also read probabilities. Its scores and labels then come from `choose`."""

    async def choose(self, messages: Sequence[Message], options: Sequence[str]) -> Choice:
        """How likely the reply is to start with each option."""


@runtime_checkable
class ReasoningJudge(Protocol):
    """A judge whose token limit can be raised for one call, as reasoning models need."""

    async def complete_within(self, messages: Sequence[Message], max_tokens: int) -> Reply:
        """As `complete`, with `max_tokens` in place of the option of that name."""


@runtime_checkable
class ChatProvider(Protocol):
    """A provider that takes a whole request, with its schema, tools and sampling settings."""

    async def send(self, request: Mapping[str, Any]) -> Reply:
        """As `complete`, for a body of OpenAI's chat API."""


@dataclass(frozen=True)
class Role:
    """What a model is used as, such as a judge or a fallback. Its flags and options are named after that."""

    name: str = "judge"
    url: str | None = None  # what --NAME-url gave


class CallOptions(Options):
    """The options that decide when and whether a call is made."""

    concurrency: PositiveInt = 8
    """The most calls in flight at once."""
    timeout: PositiveFloat | None = 120.0
    """Seconds for one call."""
    retries: NonNegativeInt = 3
    """Further calls for one question after an outage or an unusable reply. Rate limits do not count."""
    backoff: NonNegativeFloat = 0.5
    """Seconds that all callers wait after a failed call, unless the server names a time. It then doubles."""
    max_wait: NonNegativeFloat = 120.0
    """Stop the command when the server asks for a longer wait than this many seconds."""
    max_calls: NonNegativeInt | None = None
    """Stop the command at this many calls. Retries count; cached replies do not."""


class JudgeOptions(CallOptions):
    """The options of every provider. Subclass it to add options or change a default."""

    model: str = ""
    """What follows the colon in PROVIDER:MODEL."""
    role: Role = Field(default=Role(), exclude=True)
    max_tokens: PositiveInt = 2048
    """The longest reply, hidden reasoning included. Unless you set it, a judge's grows after a cut reply."""
    temperature: NonNegativeFloat = 0.0
    """The sampling temperature. It is left out for a model that takes none."""
    cache: bool = True
    """Keep a judge's usable replies on disk, and never ask the same question twice."""
    cache_dir: Path | None = None
    """The cache's folder. By default `judges` under $TUNEWRIGHT_CACHE or ~/.cache/tunewright."""


class HttpOptions(JudgeOptions):
    """The options of the providers that are reached over HTTP."""

    max_tokens: PositiveInt | None = 2048  # type: ignore[assignment]
    """The longest reply. Unless you set it, a judge's grows after a cut reply. `none` sends no limit."""
    temperature: NonNegativeFloat | None = 0.0  # type: ignore[assignment]
    """The sampling temperature. `none` sends none."""
    reasoning_effort: str | None = None
    """How long a reasoning model thinks, such as low, medium or high. By default the provider decides."""

    @field_validator("max_tokens", "temperature", mode="before")
    @classmethod
    def _read_none(cls, value: Any) -> Any:
        return None if str(value).strip().lower() in ("none", "null", "") else value
