"""What a judge provider offers: transport only. Retries, caching and parsing are in the client."""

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
    """The token counts are None where the provider gives none."""

    text: str
    finish: Literal["stop", "length", "refusal"] = "stop"
    input_tokens: int | None = None
    output_tokens: int | None = None


@dataclass(frozen=True)
class Choice:
    probabilities: Sequence[float]  # one for each option, in order; they add up to 1
    input_tokens: int | None = None


class JudgeUnavailable(Ungraded):
    """A failure that may pass: a rate limit, a server error, a lost connection."""

    def __init__(self, message: str, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class Judge(Protocol):
    """A provider may also set `identity`: a text, such as its URL, that keeps its cached replies apart."""

    async def complete(self, messages: Sequence[Message]) -> Reply:
        """Make one call, and never retry it.

        Raises JudgeUnavailable if the same call may work later, Ungraded if this call never will,
        and InputError if no call will, as with a wrong key.
        """


@runtime_checkable
class ChoosingJudge(Protocol):
    """A judge that can also read probabilities. Its scores and labels then come from `choose`."""

    async def choose(self, messages: Sequence[Message], options: Sequence[str]) -> Choice:
        """How likely the reply is to start with each option."""


class JudgeOptions(Options):
    """What every provider's factory receives. Subclass it to add options or change a default."""

    model: str = ""
    """What follows the colon in PROVIDER:MODEL."""
    max_tokens: PositiveInt = 2048
    """The longest reply, hidden reasoning included."""
    temperature: NonNegativeFloat = 0.0
    """Left out where the model takes none."""
    concurrency: PositiveInt = 8
    """Calls in flight at once."""
    timeout: PositiveFloat | None = 120.0
    """Seconds for one call."""
    retries: NonNegativeInt = 3
    """Further calls after an outage or an unusable reply."""
    backoff: NonNegativeFloat = 0.5
    """Seconds before the first retry, unless the server names a time. It doubles with each retry."""
    max_wait: float = Field(default=120.0, ge=0)
    """Give up on a call when the server asks for a longer wait than this many seconds."""
    max_calls: NonNegativeInt | None = None
    """Stop the command at this many calls. Retries count; cached replies do not."""
    cache: bool = True
    """Keep usable replies on disk, and never ask the same question twice."""
    cache_dir: Path | None = None
    """By default `judges` under $TUNEWRIGHT_CACHE or ~/.cache/tunewright."""
