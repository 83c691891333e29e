"""Telling a file's format and columns from its first rows. What is ambiguous is asked, never guessed."""

import re
import shlex
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any, Self

from pydantic import model_validator

from tunewright.base.errors import InputError, suggest
from tunewright.base.options import Options
from tunewright.data import columns
from tunewright.data.cells import Row, cell, is_blank, nested
from tunewright.data.choices import Choices, fit_choices, option_columns
from tunewright.data.layout import MARKS, Layout, column_of, group_id, id_name, with_roles
from tunewright.data.markup import END_ONLY, MARKUPS, calls_in, has_end
from tunewright.data.messages import REPLY_PATHS, is_message, read_messages
from tunewright.data.reader import sound_rows
from tunewright.data.rows import DETECT, BadRow, ReadOptions, fold_name
from tunewright.data.trajectories import are_trajectories

SAMPLE_ROWS = 500
USUAL_PAIRS = (("prompt", "completion"), ("instruction", "output"), ("instruction", "response"))
NONE = "none"  # in place of a column
EXTRAS = (*columns.SYSTEM, *columns.TOOLS, "history", *columns.MEDIA)
TALKS = (
    *columns.CONVERSATIONS,
    "contents",
    *(f"{r}.{t}" for r in columns.REQUESTS for t in ("messages", "contents")),
)
NESTED_EXTRAS = (
    "example.tools",
    *(f"{r}.{e}" for r in columns.REQUESTS for e in (*columns.SYSTEM, *columns.TOOLS)),
)
ROW_NUMBERS = ("id", "idx", "index", "uuid", "column_1", "unnamed:_0")


class UnknownLayout(InputError):
    pass


class ColumnOptions(Options):
    """What the user says of a file's columns."""

    input: list[str] = []
    """The column that the model reads. Several, separated by commas, are shown under their names."""
    target: str | None = None
    """The column that the model should write, or `none` for prompts alone."""
    text: str | None = None
    """A column of plain text to learn whole, with no prompt."""
    rejected: str | None = None
    """The column of worse replies, which makes each row a pair for DPO."""
    reasoning: str | None = None
    """A column that the model learns to write before the target, between `<think>` tags."""
    choices: list[str] = []
    """The column that lists the options of a multiple-choice question, or one column for each option."""
    system_column: str | None = None
    """The column that holds each row's system prompt, if it is not called `system`."""
    score: str | None = None
    """The column that picks the rows to learn from: a number, or a mark such as true or false."""
    group: list[str] = []
    """The columns whose ids keep rows in one split, or `none` to relate only repeated prompts. By default
    they are those that name a conversation, thread, ticket or customer."""
    unused: list[str] = []
    """Columns that get no role, whatever their names suggest."""
    min_score: float = 0.7
    """Of scored rows, only those at or above this are used."""
    strict: bool = True
    """Stop at what is in doubt: a column that may belong in the prompt, scores outside 0 to 1, or a cell such
    as `#N/A`. With false, these are taken as they stand, and so are chat templates and calls within text."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.text and (self.input or self.target):
            raise ValueError("give text, or input and target, not both")
        if self.target in self.input:
            raise ValueError("the target cannot be an input too")
        if both := {*self.input, self.target, self.text} & set(self.unused):
            raise ValueError(f"the column {both.pop()} cannot be used and unused")
        return self


def find_layout(
    source: str, given: ColumnOptions, reading: ReadOptions = DETECT, rows: Sequence[Row] | None = None
) -> Layout:
    """Find the format of a file and the role of each column, or stop where two readings are plausible.

    `rows` are the file's first rows, for a caller that has read them already.
    """

    def every_row() -> Iterable[Row]:
        return sound_rows(source, lambda row, _: row, reading) if rows is None else rows

    sample = _Sample(source, list(islice(every_row(), SAMPLE_ROWS)), given.unused, given.strict)
    if not sample.rows:
        return Layout("unknown")  # every row is bad, which reading them reports
    text, reasoning, system = given.text, given.reasoning, given.system_column
    aside = [given.rejected, reasoning, system, given.score, *given.choices]
    for name in filter(None, [*given.input, text, given.target, *aside, *given.unused, *given.group]):
        if name != NONE and not (fold_name(name) in sample.every_name or sample.values(name)):
            raise InputError(
                f"{source} has no column '{name}'. {suggest(fold_name(name), sample.every_name)}"
            )
    sample.set_aside(*aside)
    layout = Layout("text", [text]) if text else sample.layout(given)
    if reasoning and (layout.format in ("text", "prompts", "preference", "trajectory")):
        raise InputError(
            f"-o reasoning needs one reply to go before, and {source} is read as {layout.format}."
        )
    system = system and fold_name(system)
    read = (*layout.inputs, layout.conversation, layout.target, layout.rejected)
    used = {column_of(name) for name in read if name}
    # Only the sample has been seen, so a column that it lacks may still come.
    extras = {name for name in EXTRAS if column_of(name) not in used | sample.aside}
    extras |= {*filter(sample.values, NESTED_EXTRAS), *filter(None, [system])}
    extras -= {"history"} if layout.conversation or "history" not in sample.names else set()
    layout = replace(
        layout, extras=frozenset(extras), reasoning=reasoning, system=system, strict=given.strict
    )
    layout = layout if text else sample.with_contents(layout)
    demanded = "min_score" in given.model_fields_set
    score = given.score or (None if "score" in used else sample.score_column(layout, demanded))
    # An id that every row shares, such as the user's own account, tells no rows apart.
    ids = given.group or [path for path in sample.id_paths(layout.target) if _has_two_ids(every_row(), path)]
    layout = replace(layout, score=score, groups=None if NONE in ids else ids)
    return with_roles(layout, sample.every_name, given.unused)


def _has_two_ids(rows: Iterable[Row], path: str) -> bool:
    ids = filter(None, (group_id(row, path) for row in rows))
    first = next(ids, None)
    return any(id != first for id in ids)


class _Sample:
    def __init__(self, source: str, rows: Sequence[Row], unused: Sequence[str], strict: bool) -> None:
        self.source, self.rows, self.strict = source, rows, strict
        counts = Counter(fold_name(key) for row in self.rows for key in row)
        self.every_name = self.names = list(counts)
        # A stray key in a few rows says nothing about the format.
        self.common = [name for name, count in counts.items() if 2 * count >= max(counts.values())]
        self.aside: set[str] = set()
        self.set_aside(*unused)

    def set_aside(self, *names: str | None) -> None:
        """These columns have their role, and are not considered for another."""
        self.aside |= {fold_name(name) for name in names if name}
        self.names, self.common = (
            [n for n in each if n not in self.aside] for each in (self.names, self.common)
        )

    def values(self, name: str) -> list[Any]:
        found = []
        for row in self.rows if {fold_name(name), column_of(name)} & set(self.every_name) else ():
            with suppress(BadRow):
                found.append(cell(row, name))
        return [value for value in found if not is_blank(value)]

    def mostly(self, name: str, test: Callable[[Any], object]) -> bool:
        values, count = self.values(name), 0
        for value in values:
            with suppress(BadRow):
                count += bool(test(value))
        return 2 * count > len(values)

    def layout(self, given: ColumnOptions) -> Layout:
        names, inputs, target, rejected = self.common, given.input, given.target, given.rejected
        talks = [*inputs] if len(inputs) == 1 else [] if inputs else [t for t in TALKS if t not in self.aside]
        conversation = next((name for name in talks if self._holds_messages(name)), None)
        chosen = next((key for key, other in columns.PAIRS.items() if {key, other} <= set(names)), None)
        if chosen and target is None and not rejected:
            target, rejected = chosen, columns.PAIRS[chosen]
        elif self.strict and not rejected and target is None:
            rejected = next(filter(self._holds_replies, columns.REJECTED), None)
        if rejected:
            target = target or next((n for n in ("chosen", "chosen_response") if n in names), None)
            target = target or (
                self._chat(conversation, None).target if conversation else self._target(inputs)
            )
            if not (target or conversation):
                raise self._unclear(
                    f"no column holds the reply that is better than '{rejected}'",
                    [],
                    self._others(rejected)[::-1],
                )
            asked = [] if conversation else inputs or self._inputs(target, optional=True)
            return Layout("preference", asked, conversation, target, rejected)
        if conversation:
            return self._chat(conversation, target)
        if not inputs and target is None and are_trajectories(names):
            return Layout("trajectory")
        return self._table(inputs, target or self._target(inputs), given.choices)

    def with_contents(self, layout: Layout) -> Layout:
        """The layout, with what its cells hold: a chat template, whole responses, tool calls or JSON."""
        first = next(iter(layout.inputs), layout.target) if self.strict and not layout.conversation else None
        if first and (markup := next((m for m in MARKUPS if self.mostly(first, m.opens)), None)):
            layout = replace(layout, markup=markup)
            if layout.format in ("text", "prompts") and self.mostly(
                first,
                lambda text: (
                    markup.opens(text) and [t["role"] for t in markup.turns(text)[-1:]] == ["assistant"]
                ),
            ):
                layout = replace(layout, format="chat", answered=True)
            elif layout.format == "text":
                layout = replace(layout, format="prompts", answered=False)
        if not (target := layout.target):
            return layout
        if self.strict and not layout.markup and self.mostly(target, has_end):
            return replace(layout, markup=END_ONLY)
        for path in (f"{body}{path}" for body in ("", "body.") for path in REPLY_PATHS if self.strict):
            if (layout.conversation or self.values(f"{target}.model")) and 2 * len(
                self.values(f"{target}.{path}")
            ) > len(self.rows):
                return replace(layout, reply_path=path)
        if self.strict and self._has_tools() and any(map(calls_in, self.values(target))):
            return replace(layout, calls=True, structured=True)
        values = self.values(target)
        talk = any(is_message(value[0] if isinstance(value, list) else value) for value in values)
        return replace(
            layout, structured=not talk and self.mostly(target, lambda v: isinstance(v, dict | list))
        )

    def id_paths(self, target: str | None) -> list[str]:
        """The columns, and the keys within them, that name a conversation, a customer or the like."""
        paths = [name for name in self.names if name != fold_name(target or "")]
        for name in self.names:
            for value in self.values(name)[:20] if name in columns.HOLDERS else ():
                with suppress(BadRow):
                    inner = nested(value, name)
                    paths += [f"{name}.{fold_name(key)}" for key in inner] if isinstance(inner, dict) else []
        return [
            path
            for path in dict.fromkeys(paths)
            if (named := columns.GROUP_ID.fullmatch(id_name(path)))
            and (named[1] or self.mostly(path, lambda value: re.fullmatch(r"\S*[\d@]\S*", str(value))))
        ]

    def score_column(self, layout: Layout, demanded: bool) -> str | None:
        if "kto_tag" in self.names:
            return "kto_tag"
        chat = layout.format in ("chat", "sharegpt")
        replies = (
            fold_name(layout.target) in columns.REPLIES and not layout.rejected if layout.target else chat
        )
        if replies and (chat or layout.target == "completion") and self._is_true_or_false("label"):
            return "label"
        customary = layout.format in ("trajectory", "episodes") or "isscored" in self.names
        if "score" not in self.aside and (demanded or customary or (chat and "score" in self.common)):
            return "score"
        for name in columns.MARKS if replies and self.strict else ():
            if self._marks_some_bad(name) and name not in layout.inputs and not self._is_answer(name, layout):
                raise UnknownLayout(
                    f"{self.source} has the column '{name}', which may mark some replies as bad. "
                    f"To learn from the good ones alone, add -o score={name}; "
                    f"to learn from all, add -o unused={name}"
                    + ("." if chat else f"; to learn the mark itself, add -o target={name}.")
                )
        return None

    def _marks_some_bad(self, name: str) -> bool:
        marks = {str(mark).removesuffix(".0") for mark in self.values(name) if name in self.common}
        scores = {MARKS.get(fold_name(mark), {"1": 1, "0": 0, "-1": 0}.get(mark)) for mark in marks}
        return 0 in scores and None not in scores

    def _is_true_or_false(self, name: str) -> bool:
        marks = {str(mark).strip().lower() for mark in self.values(name) if name in self.names}
        return bool(marks) and marks <= {"true", "false"}

    def _is_answer(self, name: str, layout: Layout) -> bool:
        """Whether the column only repeats the reply, as where a labelled table was made into chats."""
        pairs = []
        for row in self.rows:
            with suppress(BadRow):
                pairs.append((str(row.get(name)), str(layout.parse(row).target).casefold()))
        return len(set(pairs)) == len(dict(pairs)) and (
            len(pairs) > len(set(pairs)) or all(len(r.split()) == 1 for _, r in pairs)
        )

    def _holds_replies(self, name: str) -> bool:
        """Whether every row has one. A column such as `rejected` may as well hold yes and no."""
        values = self.values(name) if name in self.common else []
        return len(values) == len(self.rows) and any(str(v).lower() not in (*MARKS, "0", "1") for v in values)

    def _has_tools(self) -> bool:
        return bool({"tools", "functions"} & set(self.names))

    def _holds_messages(self, name: str) -> bool:
        if name in ("messages", "conversations"):
            return name in self.common
        return self.mostly(
            name, lambda value: isinstance(v := nested(value, name), list) and v and is_message(v[0])
        )

    def _chat(self, name: str, target: str | None) -> Layout:
        talks = []
        for value in self.values(name):
            with suppress(BadRow):
                talks.append([message["role"] for message in read_messages(value, name, {})])
        if talks and all(roles == ["assistant"] for roles in talks):
            return Layout("text", conversation=name)
        endings = {roles[-1] for roles in talks}
        # A chat may end on a tool's result. A request does too, and then its reply is in another column.
        replied = "assistant" in endings or (
            "tool" in endings and not set(columns.REPLIES) & set(self.common)
        )
        answered = target != NONE and (replied or not talks)
        if target is None and not answered:
            target = self._target([name])
        if target == NONE or (target is None and not answered):
            return Layout("prompts", conversation=name, answered=False)
        form = "sharegpt" if name == "conversations" else "chat"
        episodes = {"example", "format_version"} <= set(self.names)
        return Layout("episodes" if episodes else form, conversation=name, target=target)

    def _table(self, inputs: Sequence[str], target: str | None, options: Sequence[str]) -> Layout:
        answered = target not in (None, NONE)
        found = (
            option_columns([n for n in self.common if n != target])
            if answered and self.strict and not inputs
            else []
        )
        choices = fit_choices(options or found, self.rows, target) if target and (options or found) else None
        if options:
            choices = choices or Choices(options)
        elif choices and self._shows(choices):
            choices, found = None, []
        if choices:
            self.set_aside(*choices.columns)
        asked = inputs or self._inputs(target, options=choices.columns if choices else ())
        if found and not choices and not {"prompt", "instruction"} & set(asked):
            raise self._unclear(
                "it is unclear whether the answers name options",
                [*asked, *found],
                [str(target)],
                alone=asked[0],
            )
        if target is None and list(asked) == ["text"]:
            if (others := self._others("text") or self._lone_companion()) and "isscored" not in self.common:
                raise self._unclear("it is unclear whether `text` is an input", ["text"], others, text="text")
            return Layout("text", asked)
        if not answered:
            return Layout("prompts", asked, answered=False, choices=choices)
        named = {"instruction": "alpaca", "prompt": "prompt-completion"}
        return Layout(named.get(asked[0], "columns"), asked, target=target, choices=choices)

    def _shows(self, choices: Choices) -> bool:
        """Whether a ready-made prompt lists the options already."""
        with suppress(BadRow):
            prompt = " ".join(str(self.rows[0].get(name)) for name in ("prompt", "instruction", "input"))
            return all(option in prompt for option in choices.options(self.rows[0]).values())
        return False

    def _lone_companion(self) -> list[str]:
        """A column that would be metadata among others, but may be the label if `text` has no other."""
        others = [name for name in self.common if name not in ("text", *ROW_NUMBERS)]
        lone = self.strict and others in (["language"], ["lang"], ["source"], ["title"], ["license"])
        return others if lone and len(set(map(str, self.values(others[0])))) > 1 else []

    def _inputs(self, besides: str | None, optional: bool = False, options: Sequence[str] = ()) -> list[str]:
        names = [name for name in self.common if name != fold_name(besides or "")]
        if "instruction" in names:
            return [
                "instruction",
                *(n for n in ("input", "context") if n not in self.aside and n in ("input", *self.names)),
            ]
        found = [name for name in names if name in columns.INPUTS or name in columns.CONTEXTS]
        if "prompt" in found and "completion" in self.common:
            return ["prompt"]
        if besides and not optional:
            if (
                not found
                and self.strict
                and fold_name(besides) in ("target", "translation", *columns.TRANSLATIONS)
            ):
                found = [name for name in names if name in columns.SOURCES and self._is_prose(name)][:1]
            found = found or self._others(besides) or [name for name in names if name in columns.SOURCES]
            titles = [
                name for name in names if name not in found and self.strict and self._is_title(name, found)
            ]
            if titles and len(found) == 1 and found != ["prompt"]:
                both = [name for name in names if name in (*titles, *found)]
                why = f"it is unclear whether the model should read '{titles[0]}' too"
                raise self._unclear(why, both, [besides], alone=found[0], options=options)
        if len(found) == 1 or (optional and not found):
            return found
        targets = (
            [besides]
            if besides
            else [
                name
                for name in self._others()
                if name not in found[:1] and (name not in found or not self._others(*found))
            ][::-1]
        )
        raise self._unclear("it is unclear which column is the input", found, targets, options=options)

    def _is_title(self, name: str, found: Sequence[str]) -> bool:
        """A subject may also be a category, and beside a familiar input a source says where it is from."""
        if name == "subject" or (name == "source" and not set(found) & set(columns.INPUTS)):
            return self._is_prose(name)
        return name in columns.TITLES and self._varies(name)

    def _varies(self, name: str) -> bool:
        texts = list(map(str, self.values(name)))
        return 2 * len(set(texts)) > len(texts)

    def _is_prose(self, name: str) -> bool:
        return self._varies(name) and self.mostly(
            name, lambda text: " " in str(text) or not str(text).isascii()
        )

    def _target(self, inputs: Sequence[str]) -> str | None:
        taken = set(map(fold_name, inputs))
        for first, second in USUAL_PAIRS:
            if first in self.names and second in self.names and second not in taken:
                return second
        found = [name for name in self.common if name in columns.TARGETS and name not in taken]
        if self.strict and set(found) & set(columns.REPLIES) and self._marks_some_bad("label"):
            found = [name for name in found if name != "label"]  # it is asked about later, as a mark
        found = found or [name for name in self.names if name in columns.TARGETS and name not in inputs][:1]
        if len(found) > 1:
            asked = list(inputs) or [name for name in self.common if name in columns.INPUTS]
            raise self._unclear(f"the target could be {' or '.join(found)}", asked, found, each_target=True)
        rarer = [
            *columns.TRANSLATIONS,
            *columns.SHAPES,
            *columns.CALLS * self._has_tools(),
            *columns.KEYS * bool(option_columns(self.every_name)),
        ]
        return next(
            iter(found or [n for n in rarer if n in self.common and n not in taken and self.strict]), None
        )

    def _others(self, *besides: str | None) -> list[str]:
        skipped = {*columns.METADATA, *ROW_NUMBERS, *EXTRAS, *(fold_name(name) for name in besides if name)}
        ids = {
            name for name in self.common if (named := columns.GROUP_ID.fullmatch(id_name(name))) and named[1]
        }
        return [name for name in self.common if name not in skipped | ids]

    def _text_path(self, name: str) -> str:
        """The path to the answer in a column such as SQuAD's `answers`, which holds more than that."""
        paths = (f"{name}.{path}" for path in ("text.0", "0.text", "text"))
        return next(
            (p for p in paths if name.startswith("answer") and self.mostly(p, lambda v: isinstance(v, str))),
            name,
        )

    def _unclear(
        self,
        why: str,
        inputs: Sequence[str],
        targets: Sequence[str],
        *,
        text: str = "",
        alone: str = "",
        options: Sequence[str] = (),
        each_target: bool = False,
    ) -> UnknownLayout:
        asked = ",".join(inputs or self._others(*targets[:1])[:1]) or "COLUMN"
        readings = [
            f"-o input={_quoted(read)} -o target={_quoted(self._text_path(target))}"
            + (f" -o choices={_quoted(','.join(options))}" if options else "")
            for read in filter(None, [asked, alone])
            for target in (targets if each_target else targets[:1]) or ["COLUMN"]
        ]
        plain = f", or train on the text alone with -o text={text}" if text else ""
        hint = (
            ""
            if inputs
            else " A table needs a header above its rows; the rows of another task need its --task."
        )
        return UnknownLayout(
            f"{self.source} has the columns {', '.join(self.every_name[:20]) or '(none)'}, and {why}. "
            f"Name them, as in {', or '.join(readings)}{plain}.{hint}"
        )


def _quoted(name: str) -> str:
    return name if re.fullmatch(r"[\w.,]+", name) else shlex.quote(name)
