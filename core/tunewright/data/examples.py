"""How a task turns the rows of a file into examples."""

import logging
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

from tunewright.base.episodes import Example
from tunewright.base.errors import InputError
from tunewright.data.reader import read_rows

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LeftOut:
    """A sound row that is not to be used, such as one with a low score."""

    reason: str  # completes "12 rows are left out: "


@dataclass(frozen=True)
class ExampleFile:
    """A task whose `open_file(source)` returns one of these works with `data check`, `convert` and `init`."""

    source: str
    format: str
    parse: Callable[[dict[str, Any], int], Example | LeftOut]  # of a row and its number; may raise BadRow
    labelled: bool = False  # whether the targets are a set of labels
    notes: Collection[str] = ()  # what the user should know; it may grow as rows are parsed

    def label(self, example: Example) -> str | None:
        return str(example.target) if self.labelled else None

    def read(self, skip_bad_rows: bool = False) -> Iterator[Example]:
        left_out: Counter[str] = Counter()
        kept = 0
        for parsed in read_rows(self.source, self.parse, skip_bad_rows=skip_bad_rows):
            if isinstance(parsed, LeftOut):
                left_out[parsed.reason] += 1
            else:
                kept += 1
                yield parsed
        if not kept:
            raise InputError(f"{self.source} has no row to use. {' '.join(describe_left_out(left_out))}")
        for note in [*self.notes, *describe_left_out(left_out)]:
            log.warning(f"{self.source}: {note}")


def describe_left_out(reasons: Counter[str]) -> list[str]:
    return [f"{n:,} {'row is' if n == 1 else 'rows are'} left out: {why}" for why, n in reasons.items()]
