"""The interface of a judge provider. It only carries messages; the client retries, caches and parses."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol, runtime_checkable

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from tunewright.base.episodes import Message
from tunewright.base.errors import Ungraded
from tunewright.base.options import Options


@dataclass(frozen=True)
class Reply:
    """A judge's reply to one call. The token counts are None where the provider gives none."""

    text: str
    finish: Literal["stop", "length", "refusal"] = "stop"
    input_tokens: int | None = None
    output_tokens: int | None = None


@dataclass(frozen=True)
class Choice:
    """How likely a judge finds each of the answers that it was offered."""

    probabilities: Sequence[float]  # one for each option, in order; they add up to 1
    input_tokens: int | None = None


class JudgeUnavailable(Ungraded):
    """A failure that may pass: a rate limit, a server error, a lost connection.

    `retry_after` is the wait in seconds that the server asked for. A failure that has one, or that is
    marked `rate_limited`, is waited out and spends none of the question's retries.
    """

    def __init__(self, message: str, retry_after: float | None = None, *, rate_limited: bool = False) -> None:
        super().__init__(message)
        self.retry_after = retry_after
        self.rate_limited = rate_limited or retry_after is not None


class Judge(Protocol):
    """A provider of judge models.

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


class JudgeOptions(Options):
    """The options of every judge. Subclass it to add options or change a default."""

    model: str = ""
    """What follows the colon in PROVIDER:MODEL."""
    max_tokens: PositiveInt = 2048
    """The longest reply, hidden reasoning included. Unless you set it, it grows after a reply is cut off."""
    temperature: NonNegativeFloat = 0.0
    """The judge's sampling temperature. It is left out for a model that takes none."""
    concurrency: PositiveInt = 8
    """The most calls in flight at once."""
    timeout: PositiveFloat | None = 120.0
    """Seconds for one call."""
    retries: NonNegativeInt = 3
    """Further calls for one question after an outage or an unusable reply. Rate limits do not count."""
    backoff: NonNegativeFloat = 0.5
    """Seconds that all callers wait after a failed call, unless the server names a time. It then doubles."""
    max_wait: float = Field(default=120.0, ge=0)
    """Stop the command when the server asks for a longer wait than this many seconds."""
    max_calls: NonNegativeInt | None = None
    """Stop the command at this many calls. Retries count; cached replies do not."""
    cache: bool = True
    """Keep usable replies on disk, and never ask the same question twice."""
    cache_dir: Path | None = None
    """The cache's folder. By default `judges` under $TUNEWRIGHT_CACHE or ~/.cache/tunewright."""
