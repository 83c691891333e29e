"""How a task turns the rows of a file into examples, and what the user is told about them."""

import logging
from array import array
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tunewright.base.episodes import Example, Message
from tunewright.base.errors import InputError
from tunewright.base.text import as_text, fold_value
from tunewright.data.reader import Problem, read_rows, scan_rows
from tunewright.data.rows import DETECT, ReadOptions

log = logging.getLogger(__name__)

SHOWN_CHARACTERS = 300
SHOWN_MESSAGES = 8
SHOWN_COLUMNS = 30
IMBALANCED_SHARE = 0.9
RARE_ROWS = 3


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
    find_shape: Callable[[], Any] = lambda: None  # the targets' `Shape`, which takes a pass over the file

    @property
    def layout(self) -> str | None:
        """The name of the layout through which the file is read, if any."""
        return self.options.layout.name if self.options.layout else None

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
                    log.info("\n".join([f"{self.source} is read as {self.layout or self.format}.", *lines]))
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


class Survey:
    """Duplicates and conflicting labels, counted in a few bytes a row."""

    def __init__(self, examples: Iterable[Example] = ()) -> None:
        # 64-bit hashes: among ten million rows, the odds of one false match are 3 in a million.
        self._prompts = array("q")
        self._rows = array("q")
        self._verbatim = array("q")
        for example in examples:
            self.add(example)

    def add(self, example: Example) -> None:
        prompt = hash(example.prompt_key())
        self._prompts.append(hash((prompt, example.system_text())))
        self._rows.append(hash((prompt, fold_value(example.target))))
        self._verbatim.append(hash((prompt, repr(example.messages), repr(example.target))))

    def __len__(self) -> int:
        return len(self._rows)

    def duplicates(self) -> int:
        """Rows that repeat an earlier row's prompt and answer."""
        return len(self) - len(np.unique(self._verbatim))

    def near_duplicates(self) -> int:
        """Further rows that do so but for letter case, spacing or the system prompt."""
        return len(np.unique(self._verbatim)) - len(np.unique(self._rows))

    def conflicts(self) -> int:
        """Prompts that have more than one answer."""
        _, distinct = np.unique(self._rows, return_index=True)
        _, answers = np.unique(np.asarray(self._prompts)[distinct], return_counts=True)
        return int((answers > 1).sum())

    def warnings(self, labels: Counter[str]) -> list[str]:
        found = []
        if duplicates := self.duplicates():
            found.append(f"{duplicates:,} of {len(self):,} rows are duplicates.")
        if near := self.near_duplicates():
            found.append(f"Rows that repeat another but for letter case, spacing or system prompt: {near:,}.")
        if not labels:
            return found
        if conflicts := self.conflicts():
            found.append(f"Prompts that have more than one label: {conflicts:,}. Keep the right one of each.")
        [(commonest, count)] = labels.most_common(1)
        if count >= IMBALANCED_SHARE * labels.total():
            share = count / labels.total()
            found.append(
                f"{share:.0%} of the rows are '{commonest}', so always saying that scores {share:.0%}."
            )
        rare = sorted(label for label, rows in labels.items() if rows < RARE_ROWS)
        if rare and count >= 10 * RARE_ROWS:
            names = ", ".join(map(repr, rare[:5])) + (", ..." if rare[5:] else "")
            found.append(f"Labels with fewer than {RARE_ROWS} rows: {names}. Check them for typos.")
        return found
