"""Turning the rows of a new file into the prompts that an adapter learned."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from tunewright.base.episodes import Example
from tunewright.base.errors import InputError, TunewrightError
from tunewright.data.columns import METADATA
from tunewright.data.detection import NO_TARGET, find_layout
from tunewright.data.examples import describe_reading
from tunewright.data.layout import UNUSED, Layout, column_of, with_roles
from tunewright.data.rows import BadRow, fold_name
from tunewright.evaluate.training_data import quietly
from tunewright.predict.answerer import Answerer

log = logging.getLogger(__name__)

Row = Mapping[str, Any]
NO_PROMPTS = ("text", "trajectory", "unknown")  # the formats whose rows cannot be asked without an answer


class RowReader:
    """Reads rows with the columns that the adapter was trained on or, failing that, with an obvious input."""

    def __init__(
        self, answerer: Answerer, source: str, first_rows: Sequence[Row], inputs: Sequence[str]
    ) -> None:
        """`inputs` are the columns that the user named, if any."""
        self.answerer = answerer
        self.layout = None
        if inputs or not self._task_reads(first_rows):
            self.layout = self._find_layout(source, first_rows, inputs)

    def __call__(self, row: Row) -> Example:
        """Raises BadRow."""
        answerer = self.answerer
        try:
            if self.layout is None:
                if answerer.task and (example := answerer.task.ask_row(row)):
                    return example
                raise BadRow(None, "it is not of the same kind as the first rows", "Give it their columns.")
            record = self.layout.question(row)
            if len(record.prompt) == 1 and not record.tools:
                return answerer.ask(record.prompt[0]["content"])
            rewritten = answerer.task.rewrite_request(record.prompt) if answerer.task else None
            return Example("row", rewritten or record.prompt, row=row, tools=record.tools)
        except InputError as error:
            raise BadRow(None, str(error).rstrip("."), "") from None

    def describe(self, first_rows: Sequence[Row]) -> None:
        """Log the use of each column, and the first row as the model will see it."""
        roles = self.layout.roles if self.layout else {}
        columns = {name: "copied to the output" if role == UNUSED else role for name, role in roles.items()}
        for row in first_rows:
            with suppress(BadRow):
                log.info("\n".join(describe_reading(columns, self.answerer.messages(self(row)))))
                return

    def _task_reads(self, rows: Sequence[Row]) -> bool:
        try:
            return bool(self.answerer.task and rows and self.answerer.task.ask_row(rows[0]))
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
            found = find_layout(source, inputs or only, NO_TARGET, rows=rows)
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
        if stored := self.answerer.adapter.record.inputs:
            layout = Layout.from_json(stored)
        elif from_file := getattr(self.answerer.task, "input_layout", None):  # the first release stored none
            with suppress(TunewrightError, OSError, StopIteration), quietly():
                layout = Layout.from_json(from_file().to_json())
        return layout if layout and layout.format not in NO_PROMPTS and _needed_columns(layout) else None


def _needed_columns(layout: Layout) -> list[str]:
    inputs = layout.inputs[:1] if layout.format == "alpaca" else layout.inputs  # its others may be left out
    options = layout.choices.columns if layout.choices else ()
    return [*filter(None, [layout.conversation]), *inputs, *options]
