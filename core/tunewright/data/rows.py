"""What every file format yields: rows of fields, or the reason why a row is bad."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import zip_longest
from typing import Any, Self

MAX_ROW_CHARACTERS = 16_000_000
MAX_NESTING = 64


@dataclass(frozen=True)
class ReadOptions:
    """How a file is read, where its content leaves that open."""

    encoding: str | None = None
    """The encoding of a text file. By default it is detected."""
    sheet: str | None = None
    """The sheet of a workbook."""
    header: bool | None = None
    """Whether a table names its columns. Without a header they are column_1, column_2 and so on."""
    layout: Any = None
    """The `LaidOut` that makes plain rows of a tool's export."""
    class_names: bool = True
    """Whether the numbers of a `ClassLabel` column are replaced by their names."""
    empty_rows: bool = False
    """Whether a row without any text is a bad row. By default it is no row at all."""


DETECT = ReadOptions()


class BadRow(Exception):
    """Raised while parsing a row. The reader adds the file and the line."""

    def __init__(self, field: str | None, problem: str, remedy: str) -> None:
        super().__init__(field, problem, remedy)
        self.field, self.problem, self.remedy = field, problem, remedy
        self.cells: Sequence[str] = ()  # what could be read of the row
        self.header: Sequence[str] = ()

    def holding(self, cells: Sequence[str], header: Sequence[str] = ()) -> Self:
        """Keep the row's cells with the error."""
        self.cells, self.header = cells, header
        return self

    def as_written(self) -> dict[str, Any]:
        """The cells under their columns' names, with a question mark for each damaged character."""
        pairs = enumerate(zip_longest(self.header, self.cells, fillvalue=""), 1)
        return {
            name or f"column_{index}": cell.encode(errors="replace").decode()
            for index, (name, cell) in pairs
            if name or cell
        }

    def __str__(self) -> str:
        return f"{f'field {self.field!r}: ' if self.field else ''}{self.problem}. {self.remedy}"


class EmptyRow(BadRow):
    """A row without any text. A blank line has no cells."""

    def __init__(self) -> None:
        super().__init__(None, "the row is empty", "Fill it in, or remove it.")


class Unreadable(BadRow):
    """A fault after which the next row cannot be found, so that skipping it would lose the rest."""


Rows = Iterator[tuple[int | None, "Fields | BadRow"]]  # each with its first line, where the file has lines


@lru_cache(maxsize=4096)
def fold_name(name: str) -> str:
    """A header, key or role without its letter case and spacing: ' User Input' gives 'user_input'."""
    plain = unicodedata.normalize("NFKC", name).replace("\ufeff", "").replace("\u200b", "")
    return re.sub(r"[\s-]+", "_", plain.strip().casefold())


@lru_cache(maxsize=256)
def _spellings(keys: tuple[str, ...]) -> dict[str, str]:
    return {fold_name(key): key for key in reversed(keys)}


class Fields(dict[str, Any]):
    """A row. It keeps its keys as they were written, and finds them in any letter case or spacing."""

    __slots__ = ()

    def _spelling(self, key: object) -> str | None:
        return _spellings(tuple(self)).get(fold_name(key)) if isinstance(key, str) else None

    def __missing__(self, key: str) -> Any:
        if (spelling := self._spelling(key)) is None:
            raise KeyError(key)
        return self[spelling]

    def __contains__(self, key: object) -> bool:
        return dict.__contains__(self, key) or self._spelling(key) is not None

    def get(self, key: str, default: Any = None, /) -> Any:
        if dict.__contains__(self, key):
            return self[key]
        return default if (spelling := self._spelling(key)) is None else self[spelling]

    def as_written(self) -> dict[str, Any]:
        """The row under the names that the file gives its columns."""
        return dict(self)


class LeftOutRow(Fields):
    """A sound row that its layout does not give to training, such as a cancelled task."""

    __slots__ = ("reason",)
    reason: str


class TableRow(Fields):
    """A row of a CSV file or a sheet. Its keys are the header's names, folded."""

    __slots__ = ("header",)
    header: Sequence[str]

    def as_written(self) -> dict[str, Any]:
        written = _spellings(tuple(self.header))
        return {written.get(key, key): value for key, value in self.items()}


def too_large() -> BadRow:
    problem = f"the row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters"
    return BadRow(None, problem, "Split it, or look for a quote or bracket that is never closed.")


def too_deep() -> BadRow:
    return BadRow(None, f"the row is nested deeper than the limit of {MAX_NESTING} levels", "Flatten it.")


def check_characters(text: str) -> None:
    """Bytes that did not decode and halves of escaped pairs are surrogates, which no tokenizer takes."""
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError as error:
            near = ascii(text[max(error.start - 20, 0) : error.end + 20])
            raise BadRow(None, f"a character is damaged, in {near}", "Retype it and save as UTF-8.") from None
