"""The format of a file's rows: which column holds what, and so what each row asks and answers."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import lru_cache
from typing import Any

from tunewright.base.episodes import Message
from tunewright.data import columns
from tunewright.data.cells import NULLS, SHEET_ERRORS, Row, cell, cell_text, is_blank, nested
from tunewright.data.choices import Choices
from tunewright.data.ids import group_id, id_name
from tunewright.data.marks import read_score
from tunewright.data.markup import MARKUPS, Markup, calls_in, is_tagged, untagged, with_schema, without_end
from tunewright.data.messages import Notes, is_message, plain_text, read_messages, read_tools, without_weights
from tunewright.data.rows import DETECT, BadRow, Fields, ReadOptions, TableRow, fold_name
from tunewright.data.targets import DerivedTarget
from tunewright.data.trajectories import read_trajectory

# More than a small model can read. A tokenizer takes some 250 bytes of memory for each character.
MAX_EXAMPLE_CHARACTERS = 1_000_000
SPEAKER = re.compile(r"(?:^|\n\n)(Human|Assistant): ?")
MESSAGES_AS_TEXT = re.compile(r"""\s*(\[\s*\{\s*"|(\[\s*)?\{\s*')(role|from|content)["']""")


@dataclass(frozen=True)
class ParsedRow:
    """What one row says, whatever its format: a prompt and what should follow it, or plain text."""

    prompt: Sequence[Message] = ()
    reply: Sequence[Message] = ()  # of a pair, the chosen one
    target: Any = None  # the reply's text or calls, unless a column says otherwise
    tools: Sequence[Mapping[str, Any]] = ()
    rejected: Sequence[Message] = ()
    text: str | None = None  # plain text, which has no prompt
    score: float | None = None
    cluster: str | None = None


@dataclass(frozen=True)
class RowFormat:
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
    reasoning: str | None = None  # the column that is written before the target, between <think> tags
    system: str | None = None  # a column of system prompts that has none of the usual names
    choices: Choices | None = None
    markup: Markup | None = None  # of the chat template that the text has already
    reply_path: str | None = None  # where the reply is, if the target is a provider's whole response
    calls: bool = False  # whether the targets are tool calls
    strict: bool = True  # whether a cell such as #N/A makes a bad row
    groups: Sequence[str] | None = ()  # the columns of ids that relate rows; None for -o group=none
    derived: DerivedTarget | None = None  # where the target is not one cell as it stands
    split: str | None = None  # the column that marks rows as train, validation or test
    reading: ReadOptions = DETECT  # how the file gives the rows that `parse` takes
    roles: Mapping[str, str] = field(default_factory=dict, compare=False)  # of every column, in words

    def parse(self, row: Row) -> ParsedRow:
        """Read one row of the file. Raises BadRow."""
        extras = _present(self.extras, tuple(row))
        for name in extras:
            if name in columns.MEDIA and row.get(name):
                raise BadRow(name, "the row holds media", "Only text can be trained on: drop such rows.")
        if self.format == "text":
            parsed = self._text(row)
        elif self.format == "trajectory":
            parsed = _trajectory(row, self.notes)
        else:
            parsed = self._pair(row) if self.rejected else self._talk(row)
            parsed = self._with_context(parsed, row, extras) if extras else parsed
        if self.strict and (size := _size(parsed)) > MAX_EXAMPLE_CHARACTERS:
            problem = f"its text has {size:,} characters, and the limit is {MAX_EXAMPLE_CHARACTERS:,}"
            raise BadRow(None, problem, "Split it into rows that fit a model's context.")
        return replace(parsed, score=read_score(row, self.score)) if self.score else parsed

    def question(self, row: Row) -> ParsedRow:
        """What a row asks, without any answer that it holds. Raises BadRow."""
        parsed = replace(self, target=None, rejected=None, score=None, answered=False).parse(row)
        asked = list(parsed.prompt)
        while asked and asked[-1]["role"] == "assistant":
            asked.pop()
        if all(message["role"] != "user" for message in asked):
            raise BadRow(self.conversation, "there is no user message to answer", "Add one.")
        return replace(parsed, prompt=without_weights(asked))

    def group_ids(self, row: Row) -> dict[str, str] | None:
        """The row's `Example.group_ids`."""
        if self.groups is None:
            return None
        return {id_name(path): id for path in self.groups if (id := group_id(row, path))}

    def to_json(self) -> dict[str, Any]:
        """The part of the format that makes the prompt, as an adapter stores it."""
        return {
            "format": self.format,
            "inputs": list(self.inputs),
            "conversation": self.conversation,
            "extras": sorted(self.extras),
            "system": self.system,
            "choices": self.choices and asdict(self.choices),
            "markup": self.markup and self.markup.name,
            "calls": self.calls,
            "strict": self.strict,
        }

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "RowFormat":
        """The reverse of `to_json`."""
        rebuilt: dict[str, Any] = {
            "extras": frozenset(stored["extras"]),
            "choices": stored["choices"] and Choices(**stored["choices"]),
            "markup": next((markup for markup in MARKUPS if markup.name == stored["markup"]), None),
        }
        return cls(**(dict(stored) | rebuilt))

    def _text(self, row: Row) -> ParsedRow:
        if self.conversation:
            first, *more = read_messages(row.get(self.conversation), self.conversation, self.notes)
            if more:
                raise BadRow(self.conversation, "the other rows are plain text", "Keep chats apart from it.")
            text = first["content"]
        else:
            text = cell_text(self._filled(row, self.inputs[0]))
        return ParsedRow(target=text, text=text)

    def _talk(self, row: Row) -> ParsedRow:
        messages = self._prompt(row)
        if self.target is None and not self.answered:
            return ParsedRow(messages)
        if self.target is None:
            return self._reasoned(_divided(messages, self.conversation), row)
        reply = self._reply(row, self.target)
        if messages[-1]["role"] == "assistant":
            return replace(_divided(messages, self.conversation), target=_target(reply[-1]))
        if self.conversation is None and len(messages) > 1 and "history" not in self.extras:
            messages = [m | {"weight": 0} if m["role"] == "assistant" else m for m in messages]
        return self._reasoned(_divided([*messages, *reply], self.target), row)

    def _reasoned(self, parsed: ParsedRow, row: Row) -> ParsedRow:
        """The reasoning goes into the reply's text, as most chat templates show no `reasoning_content`."""
        if self.reasoning is None:
            return parsed
        thought = cell_text(self._filled(row, self.reasoning)).strip()
        thought = thought.removeprefix("<think>").removesuffix("</think>").strip()
        first, *rest = parsed.reply
        content = f"<think>\n{thought}\n</think>\n\n{first['content'] or ''}"
        return replace(parsed, reply=[first | {"content": content}, *rest])

    def _pair(self, row: Row) -> ParsedRow:
        assert self.rejected is not None
        rejected = self._reply(row, self.rejected)
        if self.target:
            chosen = self._reply(row, self.target)
        else:  # the conversation ends with the chosen reply
            whole = _divided(self._prompt(row), self.conversation)
            chosen = [*(() if rejected[0]["role"] == "assistant" else whole.prompt), *whole.reply]
        better = self.target or self.conversation
        shared = next((i for i, (a, b) in enumerate(zip(chosen, rejected, strict=False)) if a != b), None)
        if shared is None:
            raise BadRow(self.rejected, f"it says the same as '{better}'", "A pair needs two replies.")
        if chosen[0]["role"] != "assistant":  # each side is the whole conversation
            prompt, chosen, rejected = chosen[:shared], chosen[shared:], rejected[shared:]
        else:
            prompt = self._prompt(row) if self.inputs or self.conversation else []
            prompt = prompt[: -len(chosen)] if prompt[-len(chosen) :] == chosen else prompt
        if not prompt or chosen[0]["role"] != "assistant" or rejected[0]["role"] != "assistant":
            raise BadRow(better, "the pair is not two replies to one prompt", "Add a `prompt` column.")
        return ParsedRow(prompt, chosen, _target(chosen[0]), rejected=rejected)

    def _prompt(self, row: Row) -> list[Message]:
        if self.conversation:
            messages = read_messages(cell(row, self.conversation), self.conversation, self.notes)
            return (
                self._untagged(messages, row) if messages[0]["role"] == "system" or messages[2:] else messages
            )
        first = self._filled(row, self.inputs[0])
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
        text = f"{text}\n\n{self.choices.listed(row)}" if self.choices else text
        return [*self._history(row), {"role": "user", "content": text}]

    def _untagged(self, messages: list[Message], row: Row) -> list[Message]:
        if not (self.strict and any(map(is_tagged, messages))):
            return messages
        has_tools = "tools" in self.extras and bool(nested(row.get("tools"), "tools"))
        plain = [each for message in messages for each in untagged(message, has_tools)]
        return read_messages(plain, self.conversation or "", self.notes)

    def _reply(self, row: Row, name: str) -> list[Message]:
        name = f"{name}.{self.reply_path}" if self.reply_path else name
        value = self.derived.read(row) if self.derived else self._filled(row, name)
        if self.calls and (calls := calls_in(value)):
            return read_messages({"role": "assistant", "tool_calls": calls}, name, self.notes)
        if messages := self._messages_in(value, name):
            return messages
        if self.markup and isinstance(value, str):
            return read_messages({"role": "assistant", "content": without_end(value)}, name, self.notes)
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
            if self.markup and self.markup.opens(value):
                return read_messages(self.markup.turns(value), name, self.notes)
            if not MESSAGES_AS_TEXT.match(value):
                return []
            value = nested(value, name)
        first = value[0] if isinstance(value, list) and value else value
        return read_messages(value, name, self.notes) if is_message(first) else []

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

    def _with_context(self, parsed: ParsedRow, row: Row, extras: Sequence[str]) -> ParsedRow:
        for name in extras:
            if is_blank(value := cell(row, name)):
                continue
            if name == self.system or name.endswith(columns.SYSTEM):
                opening = {"role": "system", "content": cell_text(plain_text(value))}
                if self.markup and self.markup.opens(value):
                    opening |= next(iter(self.markup.turns(value)), {})
                if parsed.prompt[0]["role"] != "system":
                    parsed = replace(parsed, prompt=[opening, *parsed.prompt])
                elif parsed.prompt[0] != opening:
                    raise BadRow(name, "the messages hold another system prompt", "Keep one of the two.")
            elif name.endswith(columns.TOOLS):
                tools = read_tools(value, name)
                parsed = replace(parsed, tools=list(map(with_schema, tools)) if self.calls else tools)
        return parsed

    def _filled(self, row: Row, name: str) -> Any:
        value = _required(row, name)
        if (
            self.strict
            and isinstance(value, str)
            and (value in SHEET_ERRORS or (value in NULLS and isinstance(row, TableRow)))
        ):
            remedy = "Fill it in, or remove the row. If it is meant as it stands, add -o strict=false."
            raise BadRow(name, f"it holds {value}, which stands for an error or a missing value", remedy)
        return value


@lru_cache(maxsize=256)
def _present(extras: frozenset[str], keys: tuple[str, ...]) -> list[str]:
    folded = set(map(fold_name, keys))
    return sorted(name for name in extras if name.partition(".")[0] in folded)


def _required(row: Row, name: str) -> Any:
    value = cell(row, name)
    if value is None or (isinstance(value, str) and not value.strip()):
        problem = "it is empty" if name in row else "it is missing"
        raise BadRow(name, problem, "Fill it in, or remove the row.")
    return value


def _divided(messages: list[Message], field: str | None) -> ParsedRow:
    """The prompt is all that precedes the last reply that is trained on."""
    trained = [i for i, m in enumerate(messages) if m["role"] == "assistant" and m.get("weight", 1)]
    if not trained:
        raise BadRow(field, "there is no assistant reply to train on", "Add one, or remove the row.")
    prompt, reply = messages[: trained[-1]], messages[trained[-1] :]
    if all(message["role"] != "user" for message in prompt):
        raise BadRow(field, "no user message comes before the reply", "Add one, or remove the row.")
    return ParsedRow(prompt, reply, _target(reply[0]))


def _target(reply: Message) -> Any:
    if "tool_calls" not in reply:
        return reply["content"]
    functions = (call["function"] for call in reply["tool_calls"])
    return [{"name": call["name"], "arguments": json.loads(call["arguments"])} for call in functions]


def _size(parsed: ParsedRow) -> int:
    size = len(parsed.text or "") + (len(str(parsed.tools)) if parsed.tools else 0)
    for message in (*parsed.prompt, *parsed.reply, *parsed.rejected):
        size += len(message["content"] if len(message) == 2 else str(message))
    return size


def _trajectory(row: Row, notes: Notes) -> ParsedRow:
    """The task and the last step's reply or, for a trajectory from `rollout`, its whole conversation."""
    trajectory = read_trajectory(row)
    cluster = trajectory.scenario
    if episode := trajectory.episode:
        form = RowFormat(
            "episodes", conversation="messages", extras=frozenset(["example.tools"]), notes=notes
        )
        return replace(form.parse(episode), cluster=cluster)
    text = cell(Fields(trajectory.steps[-1]), "action.parameters.text")
    if not isinstance(text, str) or not text.strip():
        raise BadRow("steps", "the last step holds no reply", "Put it in action.parameters.text.")
    if is_blank(task := trajectory.metadata.get("task")):
        raise BadRow("metadata.task", "it is missing", "Put in it what the agent was asked.")
    return ParsedRow(
        [{"role": "user", "content": cell_text(task)}],
        [{"role": "assistant", "content": text}],
        text,
        cluster=cluster,
    )
