"""The one reader of users' files. It streams, and no row leaves it unaccounted for."""

import io
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import Any, TypeVar, cast

from tunewright.base.errors import InputError
from tunewright.data.columns import TARGETS
from tunewright.data.json_rows import json_rows
from tunewright.data.rows import (
    DETECT,
    MAX_ROW_CHARACTERS,
    BadRow,
    EmptyRow,
    Fields,
    LeftOutRow,
    ReadOptions,
    Rows,
    Unreadable,
    check_characters,
    fold_name,
    too_large,
)
from tunewright.data.sources import open_source, split_names
from tunewright.data.tables import csv_rows, sheet_rows
from tunewright.data.text import STDIN, decode, find_encoding, line_pieces, open_bytes, whole_lines

log = logging.getLogger(__name__)
T = TypeVar("T")
WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # how such files begin
MOST_NOTES = 5
FIRST_ROWS, FIRST_LINES, FIRST_CHARACTERS = 200, 1000, 10_000
Located = tuple[Path, int | None, Fields | BadRow]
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


def read_rows(
    source: str | Path, parse: Parse[T], *, skip_bad_rows: bool = False, options: ReadOptions = DETECT
) -> Iterator[T]:
    """`parse(row, number)` of each row of a file, folder or Hub dataset, or of standard input for `-`.

    Rows count from 1. A BadRow, from the file or from `parse`, stops the reading, unless such rows are to
    be skipped.
    """
    good = skipped = 0
    first = None
    for result in scan_rows(source, parse, options=options):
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


def sound_rows(source: str | Path, parse: Parse[T], options: ReadOptions = DETECT) -> Iterator[T]:
    """For a first look at a file: its good rows, with no word on the others. `read_rows` reports those."""
    _check_not_stdin(source)

    def if_used(row: dict[str, Any], number: int) -> T:
        if isinstance(row, LeftOutRow):
            raise BadRow(None, row.reason, "")
        return parse(row, number)

    rows = scan_rows(source, if_used, lambda _: None, options)
    return (row for row in rows if not isinstance(row, Problem))


def _check_not_stdin(source: str | Path) -> None:
    if Path(source) == STDIN:
        raise InputError(
            "This command reads its data more than once, so not from standard input. Save it to a file."
        )


def scan_rows(
    source: str | Path,
    parse: Parse[T],
    note: Callable[[str], None] = log.warning,
    options: ReadOptions = DETECT,
) -> Iterator[T | Problem]:
    """As `read_rows`, but each bad row is yielded as a Problem."""
    notes = number = 0

    def note_a_few(text: str) -> None:
        nonlocal notes
        if (notes := notes + 1) <= MOST_NOTES:
            note(f"{files.path}: {text}{' There may be more like this.' * (notes == MOST_NOTES)}")

    files = Source(source, options, note_a_few)
    for path, line, row in options.layout.located_rows(files) if options.layout else files.located_rows():
        if isinstance(row, EmptyRow) and not options.empty_rows:
            continue
        number += 1
        try:
            if isinstance(row, BadRow):
                raise row
            result: T | Problem = parse(row, number)
        except BadRow as error:
            result = Problem(path, number, line, error)
        yield result
    if not number:
        raise InputError(f"{source} holds no rows. Check that it is the right file.")


class Source:
    """The user's file, or the files of a folder, as a `Layout` reads them."""

    def __init__(
        self, name: str | Path, options: ReadOptions = DETECT, note: Callable[[str], None] = lambda _: None
    ) -> None:
        self.name, self.options, self._note = str(name), options, note
        self.paths, self._classes = open_source(name)
        self.path = self.paths[0]  # the one that is being read
        self.line: int | None = None  # where the record that is being read began
        self.bad_rows: list[Located] = []  # those that `rows` has passed over

    @cached_property
    def first_rows(self) -> list[Fields]:
        """The first rows of a table or a JSON file. Any other file has none."""
        _check_not_stdin(self.name)
        with suppress(InputError):
            return list(islice(self.rows(), FIRST_ROWS))
        return []

    @cached_property
    def first_lines(self) -> list[str]:
        """The first lines of a text file. Any other file has none."""
        with suppress(InputError):
            return [line[:FIRST_CHARACTERS] for line in islice(self.lines(), FIRST_LINES)]
        return []

    @cached_property
    def fields(self) -> frozenset[str]:
        """The names in the first rows, in lower case and with underscores for spaces."""
        return frozenset(fold_name(key) for row in self.first_rows for key in row)

    def files(self) -> Iterator[Path]:
        """Yield each file in turn."""
        for path in self.paths:
            self.path, self.line = path, None
            yield path

    def rows(self) -> Iterator[Fields]:
        """Yield the rows of a table or a JSON file. Bad ones are reported to the user, and not yielded."""
        for path, line, row in self.located_rows():
            if isinstance(row, BadRow):
                self.bad_rows.append((path, line, row))
            else:
                self.line = line
                yield row

    def lines(self) -> Iterator[str]:
        """Yield the lines of a text file without their ends, and an empty one after each file."""
        for path in self.files():
            with open_bytes(path) as file:
                for number, line in enumerate(whole_lines(self._decoded(file)), 1):
                    self.line = self.line or (number if line.strip() else None)
                    yield line.rstrip("\n")
            yield ""

    def text(self) -> str:
        """Return all of the file that `files` yielded last."""
        with open_bytes(self.path) as file:
            return "".join(self._decoded(file))

    def located_rows(self) -> Iterator[Located]:
        """Yield every row, good or bad, with its file and line."""
        for path in self.files():
            for line, row in self._file_rows(path):
                named = isinstance(row, Fields) and self._classes and self.options.class_names
                yield path, line, _named(cast(Fields, row), self._classes) if named else row

    def _file_rows(self, path: Path) -> Rows:
        """The content decides how a file is read. Its name settles what the content leaves open."""
        suffix = Path(path.name.lower().removesuffix(".gz")).suffix
        with open_bytes(path) as file:
            if (start := file.peek(1)).startswith(b"version https://git-lfs"):
                raise InputError(f"{path} is a Git LFS pointer. Fetch the file itself with `git lfs pull`.")
            if suffix in (".parquet", ".arrow") or start.startswith(b"PAR1\x15"):
                from tunewright.data.arrow_rows import arrow_rows  # pyarrow is slow to import

                whole = file if file.seekable() else io.BytesIO(file.read())
                yield from arrow_rows(whole, path, self._classes)
            elif start.startswith(WORKBOOKS):
                yield from sheet_rows(file.read(), path, self.options, self._note)
            else:
                yield from _text_rows(self._decoded(file), suffix, self.options.header, self._note)

    def _decoded(self, file: Any) -> Iterator[str]:
        encoding = self.options.encoding or find_encoding(file, self.path, self._note, "-o encoding=NAME")
        return line_pieces(decode(file, encoding))


def own_splits(source: str) -> list[str]:
    """The splits that a folder or Hub dataset comes with. None for a file, or where one is named.

    A test split whose answers are withheld, as GLUE's is, cannot be evaluated on and is not among them.
    """
    names = split_names(source)
    return [name for name in names if name != "test" or names == [name] or not _withheld(f"{source}:test")]


@lru_cache(maxsize=8)
def _withheld(source: str) -> bool:
    def answers(row: dict[str, Any], _: int) -> list[Any]:
        return [row[name] for name in TARGETS if name in row]

    if Source(source).fields.isdisjoint(TARGETS):  # it may be no table, but have a layout
        return False
    if all(given and all(a in (None, "", -1, "-1") for a in given) for given in sound_rows(source, answers)):
        log.warning(f"{source} has no answers (they are all empty or -1), so it is not evaluated on.")
        return True
    return False


def _text_rows(pieces: Iterator[str], suffix: str, header: bool | None, note: Callable[[str], None]) -> Rows:
    opening, start = [], ""
    while len(start) < 3 and (piece := next(pieces, "")):
        opening.append(piece)
        start += "".join(piece[:4096].split())
    pieces = chain(opening, pieces)
    if suffix in (".json", ".jsonl", ".ndjson") or start.startswith(('{"', '[{"')):
        return json_rows(pieces)
    if suffix in (".txt", ".md") and "\t" not in "".join(opening[:1]):
        lines = enumerate(whole_lines(pieces), 1)
        return ((number, _text_row(line)) for number, line in lines)
    return csv_rows(whole_lines(pieces), suffix, header, note)


def _text_row(line: str) -> Fields | BadRow:
    if not line.strip():
        return EmptyRow().holding((), ["text"])
    try:
        check_characters(line)
    except BadRow as error:
        return error.holding([line.strip()], ["text"])
    return too_large() if len(line) > MAX_ROW_CHARACTERS else Fields(text=line.strip())


def _named(row: Fields, classes: Mapping[str, Sequence[str]]) -> Fields:
    """The row with names for the numbers of its classes. -1 stands for a class that is not known."""

    def name(value: Any, names: Sequence[str]) -> Any:
        if isinstance(value, list):
            return [name(member, names) for member in value]
        if value in names or not str(value).removeprefix("-").isdecimal():
            return value
        return names[int(value)] if 0 <= int(value) < len(names) else None

    for column, names in classes.items():
        if (key := column if column in row.keys() else fold_name(column)) in row:  # noqa: SIM118 - as spelt
            row[key] = name(row[key], names)
    return row
