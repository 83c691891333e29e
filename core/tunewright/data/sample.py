"""A file's first rows, and what each of their columns holds."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from tunewright.data import columns
from tunewright.data.cells import Row, cell, column_of, is_blank
from tunewright.data.rows import BadRow, TableRow, fold_name

NUMBERED = re.compile(r"(.+)#\d+")  # as a table calls columns that share a name


class Sample:
    """The first rows. `names` are the folded columns that have no role yet, and most rows have `common`."""

    def __init__(self, source: str, rows: Sequence[Row], unused: Sequence[str], strict: bool) -> None:
        self.source, self.rows, self.strict = source, rows, strict
        counts = Counter(fold_name(key) for row in self.rows for key in row)
        self.every_name = self.names = list(counts)
        # A stray key in a few rows says nothing about the format.
        self.common = [name for name, count in counts.items() if 2 * count >= max(counts.values())]
        self.header = rows[0].header if rows and isinstance(rows[0], TableRow) else ()
        self.repeated: dict[str, list[str]] = {}
        for name in self.every_name if self.header else ():
            if (numbered := NUMBERED.fullmatch(name)) and f"{numbered[1]}#2" in counts:
                self.repeated.setdefault(numbered[1], []).append(name)
        self.aside: set[str] = set()
        self.set_aside(*unused)

    def set_aside(self, *names: str | None) -> None:
        """These columns have their role, and are not considered for another."""
        folded = [fold_name(name) for name in names if name]
        self.aside.update(folded, *(self.repeated.get(name, ()) for name in folded))
        self.names, self.common = (
            [n for n in each if n not in self.aside] for each in (self.names, self.common)
        )

    def has(self, name: str) -> bool:
        return fold_name(name) in self.every_name or bool(self.values(name))

    def values(self, name: str) -> list[Any]:
        """The filled cells of a column, or of a path into one."""
        found = []
        for row in self.rows if any(n.startswith(column_of(name)) for n in self.every_name) else ():
            with suppress(BadRow):
                found.append(cell(row, name))
        return [value for value in found if not is_blank(value)]

    def mostly(self, name: str, test: Callable[[Any], object]) -> bool:
        values, count = self.values(name), 0
        for value in values:
            with suppress(BadRow):
                count += bool(test(value))
        return 2 * count > len(values)

    def varies(self, name: str) -> bool:
        texts = list(map(str, self.values(name)))
        return 2 * len(set(texts)) > len(texts)

    def is_prose(self, name: str) -> bool:
        return self.varies(name) and self.mostly(name, reads_as_words)

    def others(self, *besides: str | None) -> list[str]:
        """The common columns that may be an input or a target."""
        skipped = {*columns.METADATA, *columns.ROW_NUMBERS, *columns.EXTRAS}
        skipped |= {fold_name(name) for name in besides if name}
        ids = {n for n in self.common if (named := columns.GROUP_ID.fullmatch(n.rstrip("."))) and named[1]}
        return [name for name in self.common if name not in skipped | ids]


def reads_as_words(value: Any) -> bool:
    """Whether a value has several words, or may have them in a script without spaces."""
    return isinstance(value, str) and (" " in value or not value.isascii())
