"""A model at the level of messages."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from tunewright.base.episodes import Finish, Message, Turn
from tunewright.base.errors import Ungraded
from tunewright.chat.constraints import Constraint, ConstraintSetting


class ContextFull(Ungraded):
    """Raised when the prompt fills the model's context and leaves no room for a reply."""


@dataclass(frozen=True)
class Sampling:
    """How replies are sampled: their length limit, temperature and top-p."""

    max_tokens: int = 256
    temperature: float = 0.0  # 0 is greedy
    top_p: float = 1.0
    constraint: ConstraintSetting = None  # "auto" takes the task's, and None takes none at all


@dataclass(frozen=True)
class ChatRequest:
    """A request for the next reply in a conversation."""

    messages: Sequence[Message]
    sampling: Sampling = Sampling()
    seed: int = 0
    adapter: str | None = None
    tools: Sequence[Mapping[str, Any]] = ()
    previous: Turn | None = None  # the last turn of this conversation, whose ids are kept as sampled
    stop: Sequence[str] = ()  # the reply ends once it holds one of these, and keeps it
    until: Callable[[str], object] | None = None  # ends the reply early once true of its text; only a saving
    constraint: Constraint | None = None  # only for backends that set `obeys_constraints`
    probabilities: bool = (
        False  # whether a local decoder should work out that of each label, as an encoder does
    )


@dataclass(frozen=True)
class Completion:
    """A model's reply to a `ChatRequest`, and why it ended."""

    message: Message  # with OpenAI-style `tool_calls` if the request had tools and the model called any
    finish: Finish
    turn: Turn | None = None
    tokens: int | None = None  # the reply's length, where there is no `turn` to tell it
    probabilities: Mapping[str, float] | None = None  # of each label
    familiarity: float | None = (
        None  # from an encoder: the factor by which a new kind of input cut the confidence
    )

    @property
    def length(self) -> int:
        """Tokens in the reply. For a model that reports none, four characters count as one."""
        if self.turn is not None:
            return len(self.turn.tokens)
        said = f"{self.message.get('content') or ''}{self.message.get('tool_calls') or ''}"
        return len(said) // 4 + 1 if self.tokens is None else self.tokens

    @property
    def confidence(self) -> float | None:
        """The probability of the reply under its constraint, or None if the model does not tell it."""
        return math.exp(sum(self.turn.logprobs)) if self.turn and self.turn.logprobs else None


class ChatModel(Protocol):
    """A model that takes messages and returns a reply. It may be local or on a server."""

    name: str

    def add_adapter(self, name: str, source: str) -> None:
        """Make the adapter at `source` answer the requests that ask for `name`."""

    async def complete(self, request: ChatRequest) -> Completion:
        """Return the next reply. Raises Ungraded when the model cannot be reached."""
