"""Answering a file's rows as they are read, a batch at a time."""

import json
import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice
from typing import Any

from tunewright.base.errors import InputError
from tunewright.base.journal import make_room
from tunewright.base.terminal import progress_bar
from tunewright.base.text import as_text, short_hash
from tunewright.chat.constraints import Choices
from tunewright.data.examples import describe_reading
from tunewright.data.reader import Problem, scan_rows
from tunewright.data.roles import UNUSED
from tunewright.data.rows import BadRow, EmptyRow, Fields, ReadOptions, Unreadable
from tunewright.predict.output import RESULT_COLUMNS, Line, Output, Row
from tunewright.tuned.model import Prediction, TunedModel
from tunewright.tuned.rows import RowReader

log = logging.getLogger(__name__)

BATCH_ROWS = 256
Read = Fields | Problem


class FileRows:
    """The rows of a file or of standard input, of which only the first batch has been read."""

    def __init__(self, tuned: TunedModel, source: str, options: ReadOptions, inputs: Sequence[str]) -> None:
        self.tuned, self.source = tuned, source
        self.total = None if source == "-" else sum(1 for _ in _read(source, options, quiet=True))
        rows = _read(source, options)
        first = list(islice(rows, BATCH_ROWS))
        if not (sound := [row for row in first if not isinstance(row, Problem)]):
            cause = f"The first rows of {source} are all bad. The first: {first[0]}" if first else None
            raise InputError(cause or f"{source} holds no rows. Check that it is the right file.")
        self.reader = RowReader(tuned.record, tuned.task, source, sound, inputs, options)
        self._describe(sound)
        self.rows = chain(first, rows)
        self.counts: Counter[str] = Counter()
        self.first_error: str | None = None

    def skip_answered(self, output: Output) -> None:
        """Pass over the rows that an earlier pass answered."""
        for key, answered in output.earlier():
            if (row := next(self.rows, None)) is None or _key(row) != key:
                raise InputError(
                    f"Row {self.counts['rows'] + 1} of {self.source} is not the one answered before. "
                    "Pick another --out, or remove the .partial file."
                )
            self._count(answered)
        if self.counts:
            log.info(f"{self.counts['rows']:,} rows were answered earlier, and are kept.")

    def answer(self, output: Output, max_tokens: int | None, format: str) -> None:
        # A spreadsheet has no use for a cell that holds a number for each label.
        with_probabilities = format == "jsonl" and isinstance(self.tuned.reply_constraint, Choices)
        with progress_bar("predict", self.total, self.counts["rows"]) as advance:
            while batch := list(islice(self.rows, BATCH_ROWS)):
                output.write(lines := self._answer(batch, max_tokens, with_probabilities))
                for _, row in lines:
                    self._count(row)
                    advance()

    def _answer(self, batch: Sequence[Read], max_tokens: int | None, with_probabilities: bool) -> list[Line]:
        sound = [row for row in batch if not isinstance(row, Problem)]
        answers = iter(self.tuned.predict(sound, max_tokens, self.reader))
        lines, as_value = [], bool(self.tuned.shape and self.tuned.shape.outputs_value)
        for row in batch:
            bad = isinstance(row, Problem) and self.tuned.failure(f"line {row.line or row.row}: {row.error}")
            lines.append((_key(row), _with_answer(row, bad or next(answers), as_value, with_probabilities)))
        return lines

    def _describe(self, first_rows: Sequence[Fields]) -> None:
        """Log the use of each column, and the first row as the model will see it."""
        roles = self.reader.format.roles if self.reader.format else {}
        columns = {name: "copied to the output" if role == UNUSED else role for name, role in roles.items()}
        for row in first_rows:
            with suppress(BadRow, InputError):
                messages = self.tuned.messages(self.tuned.pose(row, self.reader))
                log.info("\n".join(describe_reading(columns, messages)))
                return

    def _count(self, row: Mapping[str, Any]) -> None:
        self.counts.update(rows=1, accepted=bool(row["accepted"]), errors=bool(row.get("error")))
        self.first_error = self.first_error or row.get("error")


def _read(source: str, options: ReadOptions, quiet: bool = False) -> Iterator[Read]:
    """Every row, the empty ones too. Blank lines at the end of the file are none."""
    note, blank = log.debug if quiet else log.warning, list[Problem]()
    rows: Iterator[Any] = scan_rows(source, lambda row, _: row, note, replace(options, empty_rows=True))
    for row in rows:
        error = row.error if isinstance(row, Problem) else None
        if isinstance(error, Unreadable):
            raise InputError(str(row))
        if isinstance(error, EmptyRow) and not error.cells:
            blank.append(row)
        else:
            yield from [*blank, row]
            blank.clear()


def _key(row: Read) -> str:
    return "" if isinstance(row, Problem) else short_hash(json.dumps(row, default=str))


def _with_answer(row: Read, answer: Prediction, as_value: bool, with_probabilities: bool) -> Row:
    own = (row.error if isinstance(row, Problem) else row).as_written()
    for name in [*RESULT_COLUMNS, *["probabilities"] * with_probabilities]:
        make_room(own, name)
    called = answer.message and answer.message.get("tool_calls")
    said = answer.value if as_value else answer.text
    said = as_text([call["function"] for call in called]) if called else said
    results: Row = {"prediction": said, "confidence": answer.confidence, "accepted": answer.accepted}
    if with_probabilities:
        results["probabilities"] = answer.probabilities
    return own | results | ({"error": answer.error} if answer.error else {})
