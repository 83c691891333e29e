"""How a task turns the rows of a file into examples."""

import logging
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tunewright.base.episodes import Example, Message
from tunewright.base.errors import InputError
from tunewright.base.text import as_text
from tunewright.data.reader import Problem, read_rows, scan_rows
from tunewright.data.rows import DETECT, ReadOptions

log = logging.getLogger(__name__)

SHOWN_CHARACTERS = 300
SHOWN_MESSAGES = 8
SHOWN_COLUMNS = 30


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
    columns: Mapping[str, str] = field(default_factory=dict)  # what each is used for, in words
    options: ReadOptions = DETECT
    shown: Callable[[Example], list[Message]] | None = None  # an example's turns as they are trained on

    def label(self, example: Example) -> str | None:
        """The example's label, if the targets are labels."""
        return str(example.target) if self.labelled else None

    def scan(self, note: Callable[[str], None] = log.warning) -> Iterator[Example | LeftOut | Problem]:
        """What becomes of each row. A bad one does not stop the reading."""
        return scan_rows(self.source, self.parse, note, self.options)

    def turns(self, example: Example) -> list[Message]:
        """An example as the model will see it, with the reply that it learns."""
        if self.shown:
            return self.shown(example)
        reply = [] if example.target is None else [{"role": "assistant", "content": as_text(example.target)}]
        return [*example.messages, *reply]

    def read(self, skip_bad_rows: bool = False) -> Iterator[Example]:
        """The examples. The use of each column is logged with the first, and any warnings after the last."""
        left_out: Counter[str] = Counter()
        kept = 0
        for parsed in read_rows(self.source, self.parse, skip_bad_rows=skip_bad_rows, options=self.options):
            if isinstance(parsed, LeftOut):
                left_out[parsed.reason] += 1
            else:
                if not kept and self.columns:
                    lines = describe_reading(self.columns, self.turns(parsed))
                    log.info("\n".join([f"{self.source} is read as {self.format}.", *lines]))
                kept += 1
                yield parsed
        if not kept:
            raise InputError(f"{self.source} has no row to use. {' '.join(describe_left_out(left_out))}")
        for note in [*self.notes, *describe_left_out(left_out)]:
            log.warning(f"{self.source}: {note}")


def describe_reading(columns: Mapping[str, str], turns: Sequence[Message]) -> list[str]:
    """The lines of two small tables: the use of each column, and one row as the model will see it."""
    said = [
        (t["role"], " ".join(as_text(t[k]) for k in ("content", "tool_calls") if t.get(k))) for t in turns
    ]
    if len(said) > SHOWN_MESSAGES:
        said[2 : 3 - SHOWN_MESSAGES] = [("...", "")]
    uses = list(columns.items())
    if len(uses) > SHOWN_COLUMNS:
        unused = [name for name, role in uses if role == "unused"]
        uses = [
            *(use for use in uses if use[1] != "unused"),
            (f"{len(unused)} more", f"unused: {', '.join(unused)}"),
        ]
    lines = []
    for title, table in (("Columns:", uses), ("One row, as the model will see it:", said)):
        width = max((len(name) for name, _ in table), default=0)
        lines += [title] * bool(table)
        for name, text in table:
            clipped = text if len(text) <= SHOWN_CHARACTERS else f"{text[:SHOWN_CHARACTERS]}..."
            lines.append(f"  {name:<{width}}  " + clipped.replace("\n", "\n" + " " * (width + 4)))
    return [line.rstrip() for block in lines for line in block.split("\n")]


def describe_left_out(reasons: Counter[str]) -> list[str]:
    return [f"{n:,} {'row is' if n == 1 else 'rows are'} left out: {why}" for why, n in reasons.items()]
