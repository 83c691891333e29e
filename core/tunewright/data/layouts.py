"""Layouts: plugins that make plain rows of what a labelling or logging tool exports."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tunewright.base.errors import InputError, suggest
from tunewright.data import columns
from tunewright.data.advice import quoted
from tunewright.data.cells import is_blank
from tunewright.data.examples import LeftOut
from tunewright.data.options import NONE, ColumnOptions
from tunewright.data.reader import Located, Source
from tunewright.data.rows import BadRow, Fields, LeftOutRow, ReadOptions, check_characters, fold_name
from tunewright.data.text import STDIN

# What a layout's code raises on a record that lacks a field, or has one of another type.
MISFITS = (LookupError, TypeError, ValueError, AttributeError)


@dataclass(frozen=True)
class LayoutRow:
    """What a `Layout` makes of one record.

    An answer is a text, a number, a list of labels, or entities as `{TYPE: [words, ...]}`. If no list in the
    file has two labels, each is learned as its one label.
    """

    columns: Mapping[str, Any]  # the input, and anything else that the user may want to name
    answers: Mapping[str, Any] = field(default_factory=dict)  # by question
    left_out: str | None = None  # why it is not to be learned; completes "3 rows are left out: "


class Layout(ABC):
    """How one tool lays out its exports. One is made for each file that it recognises."""

    inputs: Sequence[str] = ()
    """The columns that the model reads. By default they are found as in any table."""
    notes: Sequence[str] = ()
    """What the user should know about how the file is read."""

    def __init__(self, source: Source) -> None:  # noqa: B027 - most layouts have nothing to prepare
        """Look through the file, if the reading of one record depends on the others."""

    @staticmethod
    @abstractmethod
    def recognises(source: Source) -> bool:
        """Whether the file has this layout, by its `fields`, `first_rows`, `first_lines` or `path`."""

    def records(self, source: Source) -> Iterable[Any]:
        """Yield the parts of the file that each make one row. By default they are its own rows."""
        return source.rows()

    @abstractmethod
    def read(self, record: Any) -> LayoutRow:
        """Return the row of a record. Raises ValueError, with the cause, for a bad one."""


@dataclass(frozen=True)
class LaidOut:
    """A file with its layout. Until `for_training` has chosen the targets, it gives rows to answer."""

    name: str
    layout: Layout
    source: Source
    targets: Sequence[str] | None = None
    empty: Mapping[str, Any] = field(default_factory=dict)  # of the questions that take any number of answers

    def for_training(
        self, given: ColumnOptions, like: "LaidOut | None", one_label: bool = False
    ) -> tuple[ColumnOptions, "LaidOut"]:
        """Choose among the questions that the file answers. Its lists are read as those of `like` are.

        With `one_label`, a row that has several labels does not turn the others into lists.
        """
        questions: dict[str, None] = {}
        empty = dict(like.empty if like else {})
        for record in self.layout.records(self.source):
            with suppress(BadRow):
                row = self._read(record)
                for name, answer in () if row.left_out else _answers(row).items():
                    questions[name] = None
                    if isinstance(answer, dict):
                        empty[name] = {}
                    elif isinstance(answer, list):
                        several = len(answer) > 1 and not one_label
                        if several or (like and like._has_lists(name)):
                            empty[name] = []
        self.source.bad_rows.clear()
        if len(questions) > 1 and not given.target:
            flags = ", or ".join(f"-o target={quoted(name)}" for name in questions)
            raise InputError(
                f"{self.source.name} answers {len(questions)} questions. Choose one with {flags}; "
                f"or learn them as one JSON object, with -o target={quoted(','.join(questions))}."
            )
        target = given.target or next(iter(questions), None)
        given = given.model_copy(update={"target": target, "input": given.input or list(self.layout.inputs)})
        named = set(map(fold_name, (*given.input, *given.targets)))
        # In a table, what looks like another question may be the reply that the target rates.
        unused = [*given.unused, *(n for n in questions if fold_name(n) not in {*named, *columns.RATED})]
        targets = [name for name in questions if fold_name(name) in map(fold_name, given.targets)]
        return given.model_copy(update={"unused": unused}), replace(self, targets=targets, empty=empty)

    def located_rows(self, source: Source) -> Iterator[Located]:
        """Yield the plain rows, and the file's bad ones in their places."""
        for record in self.layout.records(source):
            yield from source.bad_rows
            source.bad_rows.clear()
            line, source.line = source.line, None
            try:
                row = self._read(record)
                plain = _to_answer(record, row) if self.targets is None else self._to_learn(row)
                check_characters(json.dumps(plain, ensure_ascii=False, default=str))
                yield source.path, line, plain
            except BadRow as error:
                yield source.path, line, error
        yield from source.bad_rows

    def _has_lists(self, question: str) -> bool:
        """Another file may have another name for a lone target."""
        names = self.targets if self.targets and len(self.targets) == 1 else [question]
        return self.empty.get(names[0]) == []

    def _read(self, record: Any) -> LayoutRow:
        try:
            return self.layout.read(record)
        except MISFITS as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            remedy = "Correct it, or export the file again."
            raise BadRow(None, f"it does not fit the layout {self.name} ({cause})", remedy) from None

    def _to_learn(self, row: LayoutRow) -> Fields:
        answers, reason = dict(self.empty), row.left_out
        for name, answer in _answers(row).items():
            if isinstance(answer, LeftOut):
                reason, answer = reason or (answer.reason if name in (self.targets or ()) else None), None
            elif isinstance(answer, list) and name not in self.empty:
                if len(answer) > 1 and name in (self.targets or ()):
                    reason = reason or "they have several labels, and the training rows have one each."
                answer = next(iter(answer), None)
            elif name in self.empty and is_blank(answer):
                answer = self.empty[name]
            elif isinstance(answer, str) and self.empty.get(name) == []:
                answer = [answer]
            answers[name] = answer
        if self.targets and all(
            name not in self.empty and is_blank(answers.get(name)) for name in self.targets
        ):
            reason = reason or "they have no answer yet."
        if reason is None:
            return Fields({**row.columns, **answers})
        left_out = LeftOutRow(row.columns)
        left_out.reason = reason
        return left_out


def find_layout(
    name: str, options: ReadOptions, layouts: Mapping[str, type[Layout]], asked: str | None
) -> LaidOut | None:
    """The layout that the user asked for, or else the one that recognises the file, if any does."""
    if asked == NONE or Path(name) == STDIN:
        return None
    if asked and asked not in layouts:
        raise InputError(f"Unknown layout '{asked}'. {suggest(asked, [*layouts, NONE])}")
    source = Source(name, options)
    found = [asked] if asked else [each for each, layout in layouts.items() if _recognises(layout, source)]
    if len(found) > 1:
        flags = " or ".join(f"-o layout={each}" for each in found)
        raise InputError(f"{name} fits {len(found)} layouts. Name one, with {flags}.")
    if not found:
        return None
    try:
        return LaidOut(found[0], layouts[found[0]](source), source)
    except (*MISFITS, BadRow) as error:
        raise InputError(
            f"{name} does not have the layout {found[0]} ({error}). Name another, or add -o layout=none."
        ) from error


def _recognises(layout: type[Layout], source: Source) -> bool:
    with suppress(*MISFITS, BadRow):
        return layout.recognises(source)
    return False


def _answers(row: LayoutRow) -> dict[str, Any]:
    """The answers, of which none takes the place of the input."""
    taken = set(columns.INPUTS).intersection(map(fold_name, row.columns))
    return {f"{k}_answer" if fold_name(k) in taken else k: v for k, v in row.answers.items() if v is not None}


def _to_answer(record: Any, row: LayoutRow) -> Fields:
    """All that the file says of a row, and the plain columns that make its prompt."""
    if not isinstance(record, Fields):
        return Fields({**row.columns, **row.answers})
    added = {name: value for name, value in row.columns.items() if record.get(name) != value}
    return Fields(record.as_written() | added) if added else record
