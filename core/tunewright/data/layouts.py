"""Telling a file's format and columns from its first rows. What is ambiguous is asked, never guessed."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from tunewright.base.errors import InputError, suggest
from tunewright.data import columns
from tunewright.data.messages import is_message, nested, read_messages
from tunewright.data.reader import sound_rows
from tunewright.data.records import MEDIA, Layout, Row, cell, is_blank
from tunewright.data.rows import BadRow, fold_name
from tunewright.data.trajectories import are_trajectories

SAMPLE_ROWS = 500
USUAL_PAIRS = (("prompt", "completion"), ("instruction", "output"), ("instruction", "response"))
NO_TARGET = "none"
EXTRAS = ("system", "system_prompt", "tools", "functions", "history", *MEDIA)
NESTED_TOOLS = ("input.tools", "example.tools")  # in OpenAI's pairs, and in our own episodes
# A prompt that lacked one of these would be incomplete, so they are never left out unasked.
CONTEXTS = ("context", "passage", "choices", "options", "premise", "hypothesis", "schema")


class UnknownLayout(InputError):
    pass


def find_layout(
    source: str,
    inputs: Sequence[str] = (),
    target: str | None = None,
    text: str | None = None,
    scored: bool = False,
) -> Layout:
    """The arguments name columns; `scored` demands a `score` column where that is not the custom."""
    sample = _Sample(source)
    if not sample.rows:
        return Layout("unknown")  # every row is bad, which reading them reports
    for name in [*inputs, *filter(None, [text, target])]:
        if name != NO_TARGET and not sample.holds(name):
            raise InputError(f"{source} has no column '{name}'. {suggest(fold_name(name), sample.names)}")
    layout = Layout("text", [text]) if text else sample.layout(inputs, target)
    used = {*layout.inputs, layout.conversation, layout.target, layout.rejected}
    used = {fold_name(name).partition(".")[0] for name in used if name}
    extras = {name for name in EXTRAS if name not in used} | set(filter(sample.holds, NESTED_TOOLS))
    # Only the sample has been seen, so a column that it lacks may still come.
    extras -= {"history"} if layout.conversation or "history" not in sample.names else set()
    score = None if "score" in used else sample.score_column(layout, scored)
    layout = replace(layout, extras=frozenset(extras), score=score, structured=sample.structured(layout))
    known = {*used, *extras, *columns.METADATA, score, "isscored", "reasoning" if score else None}
    unused = [name for name in sample.names if name not in known]
    if unused and layout.format not in ("trajectory", "episodes"):
        layout.notes[f"Columns that the model does not see: {', '.join(unused[:20])}."] = None
    if layout.structured:
        layout.notes[f"'{layout.target}' holds JSON values, which the model learns to write as text."] = None
    return layout


class _Sample:
    def __init__(self, source: str) -> None:
        self.source = source
        self.rows: list[Row] = list(islice(sound_rows(source, lambda row, _: row), SAMPLE_ROWS))
        counts = Counter(fold_name(key) for row in self.rows for key in row)
        self.names = list(counts)
        # A stray key in a few rows says nothing about the format.
        self.common = [name for name, count in counts.items() if 2 * count >= max(counts.values())]

    def values(self, name: str) -> list[Any]:
        found = []
        for row in self.rows:
            try:
                found.append(cell(row, name))
            except BadRow:
                continue
        return [value for value in found if not is_blank(value)]

    def holds(self, name: str) -> bool:
        return fold_name(name) in self.names or bool(self.values(name))

    def layout(self, inputs: Sequence[str], target: str | None) -> Layout:
        names = self.common
        talks = (
            [*inputs] if len(inputs) == 1 else [] if inputs else [*columns.CONVERSATIONS, "input.messages"]
        )
        conversation = next((name for name in talks if self._holds_messages(name)), None)
        chosen = next((key for key, other in columns.PAIRS.items() if {key, other} <= set(names)), None)
        if chosen and target is None:
            asked = [] if conversation else inputs or self._inputs(optional=True)
            return Layout("preference", asked, conversation, chosen, columns.PAIRS[chosen])
        if conversation:
            return self._chat(conversation, target)
        if not inputs and target is None and are_trajectories(names):
            return Layout("trajectory")
        target = target or self._target(inputs)
        inputs = inputs or self._inputs(besides=target)
        if target is None and list(inputs) == ["text"]:
            if (others := self._others("text")) and "isscored" not in names:
                raise self._unclear("it is unclear whether `text` is an input", ["text"], others, "text")
            return Layout("text", inputs)
        if target in (None, NO_TARGET):
            return Layout("prompts", inputs, answered=False)
        named = {"instruction": "alpaca", "prompt": "prompt-completion"}
        return Layout(named.get(inputs[0], "columns"), inputs, target=target)

    def structured(self, layout: Layout) -> bool:
        values = self.values(layout.target) if layout.target else []
        firsts = [
            value[0] if isinstance(value, list) else value for value in values if type(value) is not str
        ]
        talk = any(is_message(first) or (isinstance(first, dict) and "role" in first) for first in firsts)
        return not talk and 2 * sum(isinstance(value, dict | list) for value in values) > len(values)

    def score_column(self, layout: Layout, demanded: bool) -> str | None:
        if "kto_tag" in self.names:
            return "kto_tag"
        marks = (
            self.values("label")
            if layout.target == "completion" or layout.format in ("chat", "sharegpt") and not layout.target
            else []
        )
        if marks and all(str(mark).lower() in ("true", "false") for mark in marks):
            return "label"
        customary = layout.format in ("trajectory", "episodes") or "isscored" in self.names
        chat = "score" in self.common and layout.format in ("chat", "sharegpt")
        return "score" if demanded or customary or chat else None

    def _holds_messages(self, name: str) -> bool:
        values = self.values(name)
        if name in ("messages", "conversations"):
            return name in self.common
        try:
            firsts = [v[0] for value in values if isinstance(v := nested(value, name), list) and v]
        except BadRow:
            return False
        return bool(firsts) and 2 * sum(map(is_message, firsts)) > len(values)

    def _chat(self, name: str, target: str | None) -> Layout:
        talks = []
        for value in self.values(name):
            try:
                talks.append([m["role"] for m in read_messages(value, name, {}) if m["role"] != "tool"])
            except BadRow:
                continue
        if talks and all(roles == ["assistant"] for roles in talks):
            return Layout("text", conversation=name)
        answered = target != NO_TARGET and (not talks or any(roles[-1:] == ["assistant"] for roles in talks))
        if target is None and not answered:
            target = self._target([name])
        if target == NO_TARGET or (target is None and not answered):
            return Layout("prompts", conversation=name, answered=False)
        form = "sharegpt" if name == "conversations" else "chat"
        episodes = {"example", "format_version"} <= set(self.names)
        return Layout("episodes" if episodes else form, conversation=name, target=target)

    def _inputs(self, besides: str | None = None, optional: bool = False) -> list[str]:
        names = [name for name in self.common if name != fold_name(besides or "")]
        if "instruction" in names:
            return ["instruction", "input", *(["context"] if "context" in self.names else [])]
        found = [name for name in names if name in columns.INPUTS or name in CONTEXTS]
        if "prompt" in found and "completion" in self.common:
            return ["prompt"]
        found = found or (self._others(besides) if besides else [])
        if len(found) == 1 or (optional and not found):
            return found
        targets = [besides] if besides else [name for name in self._others() if name not in found[:1]][::-1]
        raise self._unclear("it is unclear which column is the input", found, targets)

    def _target(self, inputs: Sequence[str]) -> str | None:
        names = [name for name in self.common if name not in map(fold_name, inputs)]
        for first, second in USUAL_PAIRS:
            if first in self.names and second in self.names and second not in map(fold_name, inputs):
                return second
        found = [name for name in names if name in columns.TARGETS]
        found = found or [name for name in self.names if name in columns.TARGETS and name not in inputs][:1]
        if len(found) > 1:
            asked = list(inputs) or [name for name in names if name in columns.INPUTS]
            raise self._unclear(f"the target could be {' or '.join(found)}", asked, found)
        return found[0] if found else None

    def _others(self, *besides: str | None) -> list[str]:
        skipped = {*columns.METADATA, *EXTRAS, *(fold_name(name) for name in besides if name)}
        return [name for name in self.common if name not in skipped]

    def _unclear(self, why: str, inputs: list[str], targets: list[str], text: str = "") -> UnknownLayout:
        asked = ",".join(inputs or self._others(*targets[:1])[:1]) or "COLUMN"
        plain = f", or train on the text alone with -o text={text}" if text else ""
        return UnknownLayout(
            f"{self.source} has the columns {', '.join(self.names[:20]) or '(none)'}, and {why}. "
            f"Name them, as in -o input={asked} -o target={next(iter(targets), 'COLUMN')}{plain}. "
            "A table needs a header above its rows; the rows of another task need its --task."
        )
