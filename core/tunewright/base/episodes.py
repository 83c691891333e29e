"""The records that flow through a run: Example -> Episode -> Score."""

import json
import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from tunewright.base.errors import check_format
from tunewright.base.text import fold_value, short_hash

Message = dict[str, Any]
"""A chat message in OpenAI's format, with a `role` and a `content`."""
Split = Literal["train", "validation", "test"]
"""The name of a split: `train` is learned from, `validation` guides choices, and `test` is reported."""
Finish = Literal["stop", "length"]
"""Why a reply ended: the model stopped, or the reply reached its length limit."""

EPISODE_FORMAT = 1


@dataclass(frozen=True)
class Example:
    """One problem. The model sees `messages` and `tools`, and nothing else."""

    id: str
    messages: Sequence[Message] = ()
    target: Any = None
    row: Mapping[str, Any] = field(default_factory=dict)  # the task's own data, as JSON values
    slices: Mapping[str, str] = field(default_factory=dict)  # results are also reported by each of these
    cluster: str | None = None  # examples that share a problem count as one in the statistics
    tools: Sequence[Mapping[str, Any]] = ()  # OpenAI-style schemas
    # Ids that it shares with related rows, by column. None: only its cluster or a repeat is related to it.
    group_ids: Mapping[str, str] | None = field(default_factory=dict)

    def asked(self) -> list[Any]:
        """Return what each message but the system prompt says or, for plain text, the text."""
        asked = [m.get("content") or m.get("tool_calls") for m in self.messages if m["role"] != "system"]
        return asked or ([self.target] if isinstance(self.target, str) else [])

    def system_text(self) -> str:
        """Return the system prompt, folded for comparison. It is empty if there is none."""
        return "".join(fold_value(m.get("content")) for m in self.messages if m["role"] == "system")

    def prompt_key(self) -> str:
        """Return a key that is equal for the same prompt, whatever its case, spacing and system prompt."""
        return "\0".join(map(fold_value, asked)) if (asked := self.asked()) else self.fingerprint()

    def exact_key(self) -> str:
        """Return a hash of `prompt_key` and the system prompt."""
        return short_hash(self.prompt_key() + self.system_text())

    def fingerprint(self) -> str:
        """A hash of the prompt exactly as it is written. Checkpoints and adapters store it."""
        asked = [[m["role"], m.get("content")] for m in self.messages if m["role"] != "system"]
        return short_hash(json.dumps(asked or self.row or self.id, sort_keys=True, default=str))


@dataclass(frozen=True)
class Demonstration:
    """A conversation or a text for SFT to imitate.

    SFT trains on the assistant messages, except those whose `weight` is 0, or on all of `text`.
    """

    messages: Sequence[Message] = ()
    tools: Sequence[Mapping[str, Any]] = ()
    text: str | None = None


@dataclass(frozen=True)
class Preference:
    """A prompt with a chosen and a rejected continuation, for DPO."""

    prompt: Sequence[Message]
    chosen: Sequence[Message]
    rejected: Sequence[Message]
    tools: Sequence[Mapping[str, Any]] = ()


@dataclass(frozen=True)
class Score:
    """An episode's grade: either a finite `value`, or the `error` that left it ungraded."""

    value: float | None = None
    metrics: Mapping[str, float] = field(default_factory=dict)
    feedback: str = ""
    error: str | None = None

    def __post_init__(self) -> None:
        if (self.value is None) == (self.error is None):
            raise ValueError("a Score needs either a value or an error")
        object.__setattr__(self, "metrics", {name: float(value) for name, value in self.metrics.items()})
        if self.value is not None:
            object.__setattr__(self, "value", float(self.value))
        if not all(math.isfinite(number) for number in [self.value or 0.0, *self.metrics.values()]):
            raise ValueError(f"a Score must be finite, not {self.value} with metrics {self.metrics}")


@dataclass(frozen=True)
class Turn:
    """One reply as tokens: exactly what the model saw, and exactly what it sampled."""

    prompt: list[int]
    tokens: list[int]
    logprobs: list[float]
    text: str  # the prompt and the reply as rendered, which tells whether the next prompt extends them
    masks: Sequence[bytes] = ()  # under a constraint: the tokens that were allowed in place of each
    reward: float | None = None  # what the task paid for this turn alone
    state: Hashable = None  # its reward is compared with those of the turns in the same state


@dataclass
class Episode:
    """One example played once: the conversation, the sampled tokens and, after grading, the score."""

    example: Example
    messages: list[Message]
    sample: int = 0
    turns: list[Turn] = field(default_factory=list)  # empty where the model gives no tokens
    info: dict[str, Any] = field(default_factory=dict)  # what the task noted while playing, as JSON values
    truncated: bool = False  # a reply ran into a token limit
    error: str | None = None  # why it could not be played
    score: Score | None = None
    accepted: bool | None = None  # in an evaluation, whether the adapter's threshold accepts the reply

    @property
    def completion(self) -> str:
        """The text of the model's last reply."""
        for message in reversed(self.messages):
            if message["role"] == "assistant":
                return str(message.get("content") or "")
        return ""

    @property
    def value(self) -> float | None:
        """The reward, or None if the episode is ungraded."""
        return self.score.value if self.score else None

    @property
    def failure(self) -> str | None:
        """Why the episode could not be played or graded, if it could not."""
        return self.error or (self.score.error if self.score else None)

    def to_json(self) -> dict[str, Any]:
        """Return the episode as JSON values, without its tokens."""
        return {
            "format_version": EPISODE_FORMAT,
            "example": asdict(self.example),
            "sample": self.sample,
            "messages": self.messages,
            "info": self.info,
            "truncated": self.truncated,
            "error": self.error,
            "score": asdict(self.score) if self.score else None,
        } | ({} if self.accepted is None else {"accepted": self.accepted})

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Episode":
        """Rebuild an episode from the result of `to_json`, or from a row that `rank` wrote."""
        check_format(data, EPISODE_FORMAT, "This episode")
        score = data["score"]
        if score is not None:
            score = Score(**score) if isinstance(score, Mapping) else Score(score)
        return cls(
            Example(**data["example"]),
            data["messages"],
            sample=data["sample"],
            info=data["info"],
            truncated=data["truncated"],
            error=data["error"],
            score=score,
            accepted=data.get("accepted"),
        )


def replies_in_brief(episode: Episode) -> str:
    """The model's reply or, if it gave several, the first line of each. One without text shows its calls."""
    played = episode.messages[len(episode.example.messages) :]
    replies = [
        str(message.get("content") or "") or " ".join(map(_call_in_brief, message.get("tool_calls") or ()))
        for message in played
        if message["role"] == "assistant"
    ]
    if len(replies) < 2:
        return replies[0] if replies else episode.completion
    return " / ".join(reply.strip().partition("\n")[0] for reply in replies)


def _call_in_brief(call: Mapping[str, Any]) -> str:
    function = call.get("function", call)
    return f"{function.get('name')}({function.get('arguments', '')})"
