"""The one reader of users' files. It streams, and no row leaves it unaccounted for."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from tunewright.base.errors import InputError
from tunewright.data.arrow_rows import arrow_rows
from tunewright.data.json_rows import json_rows
from tunewright.data.rows import (
    MAX_ROW_CHARACTERS,
    BadRow,
    Fields,
    Rows,
    Unreadable,
    check_characters,
    too_large,
)
from tunewright.data.sources import source_files
from tunewright.data.table_rows import table_rows
from tunewright.data.text import bounded_lines, open_text

log = logging.getLogger(__name__)
T = TypeVar("T")
Parse = Callable[[dict[str, Any], int], T]


@dataclass(frozen=True)
class Problem:
    """A bad row, and where it is."""

    file: Path
    row: int
    line: int | None
    error: BadRow

    def __str__(self) -> str:
        place = [f"line {self.line}"] if self.line else []
        place += [f"row {self.row}"] if self.row != self.line else []
        return f"{self.file}, {', '.join(place)}: {self.error}"


def read_rows(source: str | Path, parse: Parse[T], *, skip_bad_rows: bool = False) -> Iterator[T]:
    """`parse(row, number)` of each row of a file, folder or Hub dataset. Rows count from 1.

    A BadRow, from the file or from `parse`, stops the reading, unless such rows are to be skipped.
    """
    good = skipped = 0
    first = None
    for result in scan_rows(source, parse):
        if not isinstance(result, Problem):
            good += 1
            yield result
        elif isinstance(result.error, Unreadable):
            raise InputError(str(result))
        elif not skip_bad_rows:
            raise InputError(f"{result} To go on without bad rows, add --skip-bad-rows.")
        else:
            skipped += 1
            first = first or result
    if not good:
        raise InputError(f"Every row of {source} is bad. The first: {first}")
    if skipped:
        log.warning(f"Skipped {skipped} bad row{'s' * (skipped > 1)} of {good + skipped}. The first: {first}")


def sound_rows(source: str | Path, parse: Parse[T]) -> Iterator[T]:
    """For a first look at a file: its good rows, with no word on the others. `read_rows` reports those."""
    return (row for row in scan_rows(source, parse, lambda _: None) if not isinstance(row, Problem))


def scan_rows(
    source: str | Path, parse: Parse[T], note: Callable[[str], None] = log.warning
) -> Iterator[T | Problem]:
    """As `read_rows`, but each bad row is yielded as a Problem."""
    number = 0
    for path in source_files(source):
        for line, row in _file_rows(path, note):
            number += 1
            try:
                result = Problem(path, number, line, row) if isinstance(row, BadRow) else parse(row, number)
            except BadRow as error:
                result = Problem(path, number, line, error)
            yield result
    if not number:
        raise InputError(f"{source} holds no rows. Check that it is the right file.")


def _file_rows(path: Path, note: Callable[[str], None]) -> Rows:
    """The content decides how a file is read. Its name settles what the content leaves open."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in (".parquet", ".arrow") or _is_parquet(path):
        yield from arrow_rows(path)
        return
    with open_text(path) as file:
        start = "".join(file.read(4096).split())
        file.seek(0)
        if suffix in (".json", ".jsonl", ".ndjson") or start.startswith(('{"', '[{"')):
            yield from json_rows(file)
        elif suffix in (".txt", ".md") and "\t" not in file.readline(4096):
            file.seek(0)
            lines = enumerate(bounded_lines(file), 1)
            yield from ((number, _text_row(line)) for number, line in lines if line.strip())
        else:
            file.seek(0)
            yield from table_rows(file, suffix, lambda text: note(f"{path}: {text}"))


def _is_parquet(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(5) == b"PAR1\x15"
    except OSError:
        return False  # reading it as text gives the reason


def _text_row(line: str) -> Fields | BadRow:
    try:
        check_characters(line)
    except BadRow as error:
        return error
    return too_large() if len(line) > MAX_ROW_CHARACTERS else Fields(text=line.strip())
