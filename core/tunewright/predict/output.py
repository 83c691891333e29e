"""Where `predict` writes: standard output, or a file that a later pass can finish."""

import csv
import io
import json
import logging
import re
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from tunewright.base.errors import InputError
from tunewright.base.files import atomic_file, check_new, locked
from tunewright.base.journal import Journal
from tunewright.base.text import as_text

log = logging.getLogger(__name__)

RESULT_COLUMNS = ("prediction", "confidence", "accepted", "error")
SUFFIXES = {".jsonl": "jsonl", ".ndjson": "jsonl", ".csv": "csv"}
# A spreadsheet runs a cell that starts so as a formula, unless it is a plain number.
FORMULA = re.compile(r"(?![-+]?\d*[.,]?\d+(e[-+]?\d+)?\Z)\s*[=+\-@\t\r＝＋－＠]", re.IGNORECASE)

Row = dict[str, Any]
Line = tuple[str, Row]  # a hash of the input row, and the output row


def output_format(out: Path | None, asked: str | None) -> str:
    if asked is None and out and out.suffix.lower() not in SUFFIXES:
        raise InputError(
            f"The output is JSONL or CSV, so it cannot be {out}. End its name with .jsonl or .csv."
        )
    return asked or (SUFFIXES[out.suffix.lower()] if out else "jsonl")


class Output:
    """`earlier` gives the lines that an interrupted pass left, and `write` adds more."""

    def __init__(self, journal: Journal | None) -> None:
        self.journal = journal

    def earlier(self) -> Iterator[Line]:
        lines = self.journal.stream() if self.journal else ()
        return ((line["input"], line["row"]) for line in lines if "row" in line)

    def write(self, lines: Sequence[Line]) -> None:
        if self.journal:
            self.journal.append(*({"input": key, "row": row} for key, row in lines))
        else:
            _write_jsonl(sys.stdout, (row for _, row in lines))
            sys.stdout.flush()


@contextmanager
def open_output(out: Path | None, format: str, method: Any) -> Iterator[Output]:
    """`method` is whatever decides the answers. Rows from a pass with another one are not kept."""
    if out is not None:
        with locked(out):
            yield from _to_file(out, format, method)
    elif format == "csv":  # its header needs the columns of every row
        with tempfile.TemporaryDirectory() as scratch:
            yield (output := Output(Journal(Path(scratch, "rows"))))
            _write_csv(sys.stdout, lambda: (row for _, row in output.earlier()))
    else:
        yield Output(None)


def _to_file(out: Path, format: str, method: Any) -> Iterator[Output]:
    check_new(out)
    journal = Journal(out.with_name(f"{out.name}.partial"))
    journal.begin({"method": method})
    output = Output(journal)
    try:
        yield output
    except BaseException:
        if next(output.earlier(), None):
            log.warning(f"The answers so far are in {journal.path}. Run the same command to go on.")
        else:
            journal.path.unlink()
        raise
    with atomic_file(out) as file:
        # Excel takes a CSV file for UTF-8 only if it has a byte order mark.
        text = io.TextIOWrapper(file, "utf-8-sig" if format == "csv" else "utf-8", "backslashreplace", "")
        if format == "csv":
            _write_csv(text, lambda: (row for _, row in output.earlier()))
        else:
            _write_jsonl(text, (row for _, row in output.earlier()))
        text.detach()
    journal.path.unlink()


def _write_jsonl(file: TextIO, rows: Iterable[Row]) -> None:
    file.writelines(json.dumps(row, ensure_ascii=False, default=str) + "\n" for row in rows)


def _write_csv(file: TextIO, rows: Callable[[], Iterable[Row]]) -> None:
    names = dict.fromkeys(name for row in rows() for name in row)
    columns = [
        *(name for name in names if name not in RESULT_COLUMNS),
        *filter(names.__contains__, RESULT_COLUMNS),
    ]
    writer = csv.writer(file)
    writer.writerow(map(_cell, columns))
    writer.writerows([_cell(row.get(name)) for name in columns] for row in rows())


def _cell(value: Any) -> str:
    text = "" if value is None else as_text(value)
    return f"'{text}" if FORMULA.match(text) else text
