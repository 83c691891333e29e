"""Turning the rows of a new file into the prompts that an adapter learned."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from tunewright.base.episodes import Example
from tunewright.base.errors import InputError, TunewrightError
from tunewright.base.terminal import quietly
from tunewright.data.columns import METADATA
from tunewright.data.detection import NONE, ColumnOptions, find_layout
from tunewright.data.layout import Layout, ParsedRow, column_of, with_roles
from tunewright.data.rows import BadRow, fold_name
from tunewright.play.task import Task
from tunewright.records.adapter import AdapterRecord

Row = Mapping[str, Any]
NO_PROMPTS = ("text", "trajectory", "unknown")  # the formats whose rows cannot be asked without an answer


class RowReader:
    """Reads rows with the columns that the adapter was trained on or, failing that, with an obvious input."""

    def __init__(
        self,
        record: AdapterRecord,
        task: Task | None,
        source: str,
        first_rows: Sequence[Row],
        inputs: Sequence[str] = (),
    ) -> None:
        """`inputs` are the columns that the user named, if any."""
        self.record, self.task = record, task
        self.layout = None
        if inputs or not self._task_reads(first_rows):
            self.layout = self._find_layout(source, first_rows, inputs)
        self.reads_chats = bool(self.layout and self.layout.conversation)

    def __call__(self, row: Row) -> Example | ParsedRow:
        """The row as its task poses it, or else what its columns ask. Raises BadRow or InputError."""
        if self.layout:
            return self.layout.question(row)
        if self.task and (example := self.task.ask_row(row)):
            return example
        raise BadRow(None, "it is not of the same kind as the first rows", "Give it their columns.")

    def _task_reads(self, rows: Sequence[Row]) -> bool:
        try:
            return bool(self.task and rows and self.task.ask_row(rows[0]))
        except (BadRow, InputError):
            return True

    def _find_layout(self, source: str, rows: Sequence[Row], inputs: Sequence[str]) -> Layout:
        trained, names = (
            self._trained_layout(),
            list(dict.fromkeys(fold_name(k) for row in rows for k in row)),
        )
        needed = _needed_columns(trained) if trained else []
        missing = [name for name in needed if not {fold_name(name), column_of(name)} & set(names)]
        if trained and not inputs and not missing:
            return with_roles(trained, names, ())
        if len(needed) > 1 and not inputs and "messages" not in names:
            raise InputError(
                f"The adapter reads the columns {', '.join(needed)}, and {source} lacks "
                f"{', '.join(missing)}. Give the columns those names."
            )
        only = names if len(names) == 1 and names[0] not in METADATA else []
        try:
            found = find_layout(source, ColumnOptions(input=list(inputs or only), target=NONE), rows=rows)
        except InputError:
            if inputs:
                raise
            raise InputError(
                f"{source} has the columns {', '.join(names[:20])}, and it is unclear which is the input. "
                "Name it with -o input=COLUMN."
            ) from None
        return replace(found, format="alpaca") if trained and trained.format == "alpaca" else found

    def _trained_layout(self) -> Layout | None:
        layout = None
        if stored := self.record.inputs:
            layout = Layout.from_json(stored)
        elif from_file := getattr(self.task, "input_layout", None):  # the first release stored none
            with suppress(TunewrightError, OSError, StopIteration), quietly():
                layout = Layout.from_json(from_file().to_json())
        return layout if layout and layout.format not in NO_PROMPTS and _needed_columns(layout) else None


def _needed_columns(layout: Layout) -> list[str]:
    inputs = layout.inputs[:1] if layout.format == "alpaca" else layout.inputs  # its others may be left out
    options = layout.choices.columns if layout.choices else ()
    return [*filter(None, [layout.conversation]), *inputs, *options]
