"""A row of any format as a Record: a prompt, and what should follow it."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

from tunewright.base.episodes import Message
from tunewright.data.messages import Notes, cell_text, is_message, nested, read_messages, read_tools
from tunewright.data.rows import BadRow, Fields, fold_name
from tunewright.data.trajectories import read_trajectory

Row = Mapping[str, Any]

MEDIA = ("images", "image", "videos", "audios")
SPEAKER = re.compile(r"(?:^|\n\n)(Human|Assistant): ?")


@dataclass(frozen=True)
class Record:
    prompt: Sequence[Message] = ()
    reply: Sequence[Message] = ()  # of a pair, the chosen one
    target: Any = None  # the reply's text or calls, unless a column says otherwise
    tools: Sequence[Mapping[str, Any]] = ()
    rejected: Sequence[Message] = ()
    text: str | None = None  # plain text, which has no prompt
    score: float | None = None
    cluster: str | None = None


@dataclass(frozen=True)
class Layout:
    """Which column holds what, in one file."""

    format: str
    inputs: Sequence[str] = ()
    conversation: str | None = None
    target: str | None = None
    rejected: str | None = None
    answered: bool = True  # False for a file of prompts alone
    structured: bool = False  # whether the targets are JSON values
    score: str | None = None  # the column, where rows are picked by their score
    extras: frozenset[str] = frozenset()  # optional columns, such as `system` and `tools`
    notes: Notes = field(default_factory=dict, compare=False)

    def record(self, row: Row) -> Record:
        """Raises BadRow."""
        extras = _present(self.extras, tuple(row))
        for name in extras:
            if name in MEDIA and row.get(name):
                raise BadRow(name, "the row holds media", "Only text can be trained on: drop such rows.")
        if self.format == "text":
            record = self._text(row)
        elif self.format == "trajectory":
            record = _trajectory(row, self.notes)
        else:
            record = _with_context(self._pair(row) if self.rejected else self._talk(row), row, extras)
        return replace(record, score=_score(row, self.score)) if self.score else record

    def _text(self, row: Row) -> Record:
        if self.conversation:
            first, *more = read_messages(row.get(self.conversation), self.conversation, self.notes)
            if more:
                raise BadRow(self.conversation, "the other rows are plain text", "Keep chats apart from it.")
            text = first["content"]
        else:
            text = cell_text(_required(row, self.inputs[0]))
        return Record(target=text, text=text)

    def _talk(self, row: Row) -> Record:
        messages = self._prompt(row)
        if self.target is None:
            return _divided(messages, self.conversation) if self.answered else Record(messages)
        reply = self._reply(row, self.target)
        if messages[-1]["role"] == "assistant":
            return replace(_divided(messages, self.conversation), target=_target(reply[-1]))
        if self.conversation is None and len(messages) > 1 and "history" not in self.extras:
            messages = [m | {"weight": 0} if m["role"] == "assistant" else m for m in messages]
        return _divided([*messages, *reply], self.target)

    def _pair(self, row: Row) -> Record:
        assert self.target is not None and self.rejected is not None
        chosen, rejected = self._reply(row, self.target), self._reply(row, self.rejected)
        shared = next((i for i, (a, b) in enumerate(zip(chosen, rejected, strict=False)) if a != b), None)
        if shared is None:
            raise BadRow(self.rejected, f"it says the same as '{self.target}'", "A pair needs two replies.")
        if chosen[0]["role"] != "assistant":  # each side is the whole conversation
            prompt, chosen, rejected = chosen[:shared], chosen[shared:], rejected[shared:]
        else:
            prompt = self._prompt(row) if self.inputs or self.conversation else []
            prompt = prompt[: -len(chosen)] if prompt[-len(chosen) :] == chosen else prompt
        if not prompt or chosen[0]["role"] != "assistant" or rejected[0]["role"] != "assistant":
            raise BadRow(self.target, "the pair is not two replies to one prompt", "Add a `prompt` column.")
        return Record(prompt, chosen, _target(chosen[0]), rejected=rejected)

    def _prompt(self, row: Row) -> list[Message]:
        if self.conversation:
            return read_messages(cell(row, self.conversation), self.conversation, self.notes)
        first = _required(row, self.inputs[0])
        if len(self.inputs) == 1:
            if messages := self._messages_in(first, self.inputs[0]):
                return [*self._history(row), *messages]
            text = cell_text(first)
        else:
            values = {
                name: cell_text(v).strip() for name in self.inputs if not is_blank(v := cell(row, name))
            }
            parts = values.values() if self.format == "alpaca" else (f"{k}: {v}" for k, v in values.items())
            text = "\n\n".join(parts)
        return [*self._history(row), {"role": "user", "content": text}]

    def _reply(self, row: Row, name: str) -> list[Message]:
        value = _required(row, name)
        if messages := self._messages_in(value, name):
            return messages
        if isinstance(value, dict | list) and not self.structured:
            raise BadRow(
                name,
                f"it is {'an object' if isinstance(value, dict) else 'a list'}, and other rows hold text",
                "If the model should write this JSON, give it as a string.",
            )
        if self.rejected and isinstance(value, str) and value.lstrip().startswith("Human: "):
            parts = SPEAKER.split(value.strip())[1:]
            turns = [
                {"role": who, "content": said} for who, said in zip(parts[::2], parts[1::2], strict=True)
            ]
            return read_messages(turns, name, self.notes)
        return [{"role": "assistant", "content": cell_text(value)}]

    def _messages_in(self, value: Any, name: str) -> list[Message]:
        """The messages in a cell that could as well hold plain text."""
        if isinstance(value, str):
            if not re.match(r'\s*\[\s*\{\s*"(role|from|content)"', value):
                return []
            value = nested(value, name)
        first = value[0] if isinstance(value, list) and value else value
        calls = isinstance(first, dict) and "role" in first and "tool_calls" in first
        return read_messages(value, name, self.notes) if calls or is_message(first) else []

    def _history(self, row: Row) -> list[Message]:
        history = nested(row.get("history"), "history") if "history" in self.extras else None
        if not history:
            return []
        if isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history):
            roles = ("user", "assistant")
            history = [
                {"role": r, "content": c} for pair in history for r, c in zip(roles, pair, strict=True)
            ]
        return read_messages(history, "history", self.notes)


@lru_cache(maxsize=256)
def _present(extras: frozenset[str], keys: tuple[str, ...]) -> list[str]:
    folded = set(map(fold_name, keys))
    return sorted(name for name in extras if name.partition(".")[0] in folded)


def _with_context(record: Record, row: Row, extras: Sequence[str]) -> Record:
    for name in extras:
        if is_blank(value := cell(row, name)):
            continue
        if name in ("system", "system_prompt"):
            opening = {"role": "system", "content": cell_text(value)}
            if record.prompt[0]["role"] != "system":
                record = replace(record, prompt=[opening, *record.prompt])
            elif record.prompt[0] != opening:
                raise BadRow(name, "the messages hold another system prompt", "Keep one of the two.")
        elif name.endswith(("tools", "functions")):
            record = replace(record, tools=read_tools(value, name))
    return record


def cell(row: Row, name: str) -> Any:
    """The value of a column, or of a path into one, such as `meta.answer`."""
    value = row.get(name)
    if value is None and "." in name:
        head, _, rest = name.partition(".")
        inner = nested(row.get(head), head)
        return cell(Fields(inner), rest) if isinstance(inner, dict) else None
    return value


def is_blank(value: Any) -> bool:
    return not value.strip() if isinstance(value, str) else value in (None, [], {})


def is_false(value: Any) -> bool:
    return str(value).strip().lower() in ("false", "0", "no")


def _required(row: Row, name: str) -> Any:
    value = cell(row, name)
    if value is None or (isinstance(value, str) and not value.strip()):
        problem = "it is empty" if name in row else "it is missing"
        raise BadRow(name, problem, "Fill it in, or remove the row.")
    return value


def _divided(messages: list[Message], field: str | None) -> Record:
    """The prompt is all that precedes the last reply that is trained on."""
    trained = [i for i, m in enumerate(messages) if m["role"] == "assistant" and m.get("weight", 1)]
    if not trained:
        raise BadRow(field, "there is no assistant reply to train on", "Add one, or remove the row.")
    prompt, reply = messages[: trained[-1]], messages[trained[-1] :]
    if all(message["role"] != "user" for message in prompt):
        raise BadRow(field, "no user message comes before the reply", "Add one, or remove the row.")
    return Record(prompt, reply, _target(reply[0]))


def _target(reply: Message) -> Any:
    if "tool_calls" not in reply:
        return reply["content"]
    functions = (call["function"] for call in reply["tool_calls"])
    return [{"name": call["name"], "arguments": json.loads(call["arguments"])} for call in functions]


def _trajectory(row: Row, notes: Notes) -> Record:
    """The task and the last step's reply or, for a trajectory from `rollout`, its whole conversation."""
    trajectory = read_trajectory(row)
    cluster = None if trajectory.scenario is None else str(trajectory.scenario)
    if episode := trajectory.episode:
        layout = Layout("episodes", conversation="messages", extras=frozenset(["example.tools"]), notes=notes)
        return replace(layout.record(episode), cluster=cluster)
    text = cell(Fields(trajectory.steps[-1]), "action.parameters.text")
    if not isinstance(text, str) or not text.strip():
        raise BadRow("steps", "the last step holds no reply", "Put it in action.parameters.text.")
    if is_blank(task := trajectory.metadata.get("task")):
        raise BadRow("metadata.task", "it is missing", "Put in it what the agent was asked.")
    return Record(
        [{"role": "user", "content": cell_text(task)}],
        [{"role": "assistant", "content": text}],
        text,
        cluster=cluster,
    )


def _score(row: Row, name: str) -> float | None:
    value: Any = row.get(name)
    value = value.get("value") if isinstance(value, dict) else value
    if is_blank(value) or is_false(row.get("isScored")):
        return None
    if name in ("kto_tag", "label"):
        return float(not is_false(value))
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        raise BadRow(name, f"{value!r} is not a number", "Write it as one, such as 0.8.") from None
