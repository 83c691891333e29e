"""Turning the rows of a new file into the prompts that an adapter learned."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from tunewright.base.episodes import Example
from tunewright.base.errors import InputError, TunewrightError
from tunewright.base.terminal import quietly
from tunewright.data.advice import check_header
from tunewright.data.cells import column_of
from tunewright.data.columns import METADATA
from tunewright.data.detection import find_format
from tunewright.data.formats import ParsedRow, RowFormat
from tunewright.data.options import NONE, ColumnOptions
from tunewright.data.roles import with_roles
from tunewright.data.rows import DETECT, BadRow, ReadOptions, fold_name
from tunewright.data.sample import Sample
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
        reading: ReadOptions = DETECT,
    ) -> None:
        """`inputs` are the columns that the user named, if any."""
        self.record, self.task = record, task
        self.format = None
        if inputs or not self._task_reads(first_rows):
            self.format = self._find_format(source, first_rows, inputs, reading)
        self.reads_chats = bool(self.format and self.format.conversation)

    def __call__(self, row: Row) -> Example | ParsedRow:
        """The row as its task poses it, or else what its columns ask. Raises BadRow or InputError."""
        if self.format:
            return self.format.question(row)
        if self.task and (example := self.task.ask_row(row)):
            return example
        raise BadRow(None, "it is not of the same kind as the first rows", "Give it their columns.")

    def _task_reads(self, rows: Sequence[Row]) -> bool:
        try:
            return bool(self.task and rows and self.task.ask_row(rows[0]))
        except (BadRow, InputError):
            return True

    def _find_format(
        self, source: str, rows: Sequence[Row], inputs: Sequence[str], reading: ReadOptions
    ) -> RowFormat:
        trained, names = (
            self._trained_format(),
            list(dict.fromkeys(fold_name(k) for row in rows for k in row)),
        )
        needed = _needed_columns(trained) if trained else []
        missing = [name for name in needed if not {fold_name(name), column_of(name)} & set(names)]
        if trained and not inputs and not missing:
            return with_roles(trained, names, ())
        if reading.header is None and not inputs:
            check_header(Sample(source, rows, (), strict=True), answered=False)
        if len(needed) > 1 and not inputs and "messages" not in names:
            raise InputError(
                f"The adapter reads the columns {', '.join(needed)}, and {source} lacks "
                f"{', '.join(missing)}. Give the columns those names."
            )
        only = names if len(names) == 1 and (names[0] not in METADATA or reading.header is False) else []
        try:
            found = find_format(source, ColumnOptions(input=list(inputs or only), target=NONE), reading, rows)
        except InputError:
            if inputs:
                raise
            raise InputError(
                f"{source} has the columns {', '.join(names[:20])}, and it is unclear which is the input. "
                "Name it with -o input=COLUMN."
            ) from None
        return replace(found, format="alpaca") if trained and trained.format == "alpaca" else found

    def _trained_format(self) -> RowFormat | None:
        form = None
        if stored := self.record.inputs:
            form = RowFormat.from_json(stored)
        elif from_file := getattr(self.task, "input_format", None):  # the first release stored none
            with suppress(TunewrightError, OSError, StopIteration), quietly():
                form = RowFormat.from_json(from_file().to_json())
        return form if form and form.format not in NO_PROMPTS and _needed_columns(form) else None


def _needed_columns(form: RowFormat) -> list[str]:
    inputs = form.inputs[:1] if form.format == "alpaca" else form.inputs  # its others may be left out
    options = form.choices.columns if form.choices else ()
    return [*filter(None, [form.conversation]), *inputs, *options]
