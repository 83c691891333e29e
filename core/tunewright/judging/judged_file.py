"""A judge's pass over a file, which can be killed and run again.

Each judged row is appended to OUT.partial at once. OUT appears whole, at the end. Every judged row
carries an id made from its input row and the method, so a later pass knows which rows are its own. A
file with any other row is left alone.
"""

import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from tunewright.base.cache import digest
from tunewright.base.errors import InputError, TunewrightError
from tunewright.base.files import locked
from tunewright.base.journal import Journal, make_room
from tunewright.base.process import map_bounded
from tunewright.base.terminal import progress_bar
from tunewright.play.groups import check_ungraded

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
STAMP = "judged_by"

Record = dict[str, Any]
Outcome = Record | str  # the fields to add to a row, or why there are none


class JudgedFile:
    """The output of `rank` or `data label` while it is being written."""

    def __init__(self, out: Path, rows: Sequence[Record], stamp: Mapping[str, Any], method: Any) -> None:
        """`stamp` is written into each row. `method` is whatever else would change the answers."""
        self.out = out
        self.partial = Journal(out.with_name(f"{out.name}.partial"), ensure_ascii=False)
        self.rows = rows
        self.stamp = {"format_version": FORMAT_VERSION, **stamp}
        self.done: dict[int, Record] = {}
        self.errors: dict[int, str] = {}
        self._hashes = [digest(row) for row in rows]
        self._ids: list[str] = []
        seen: Counter[str] = Counter()
        for content in self._hashes:
            seen[content] += 1
            self._ids.append(digest([stamp, method, content, seen[content]])[:20])

    @contextmanager
    def open(self, is_done: Callable[[Record], bool]) -> Iterator[None]:
        """Lock the output, and read the rows that earlier passes finished."""
        if self.out.is_dir() or self.out.suffix.lower() in (".csv", ".tsv", ".parquet"):
            raise InputError(f"The output is a JSONL file, so it cannot be {self.out}. Pick another --out.")
        with locked(self.out):
            kept = self._read(self.partial.path)
            self.done = {index: row for index, row in [*self._read(self.out), *kept] if is_done(row)}
            if self.done:
                log.info(f"{len(self.done)} of {len(self.rows)} rows were judged earlier, and are kept.")
            yield

    def annotated(self, index: int, fields: Mapping[str, Any]) -> Record:
        """The row with `fields` added. A value that is in their way moves to `previous_NAME`."""
        row = dict(self.rows[index])
        for name, value in {**fields, STAMP: {**self.stamp, "id": self._ids[index]}}.items():
            make_room(row, name)
            row[name] = value
        return row

    async def fill(
        self,
        label: str,
        units: Sequence[Sequence[int]],
        judge: Callable[[Sequence[int]], Awaitable[Sequence[Outcome]]],
        concurrency: int,
    ) -> None:
        """Judge each unit of rows. After a fatal error the calls in flight finish, as they are paid for."""
        stopped: list[TunewrightError] = []

        async def work(unit: Sequence[int]) -> None:
            if stopped:
                return
            try:
                outcomes = await judge(unit)
            except TunewrightError as error:
                stopped.append(error)
                return
            self._keep(dict(zip(unit, outcomes, strict=True)))
            advance()

        with progress_bar(label, len(units)) as advance:
            await map_bounded(work, units, concurrency)
        if stopped:
            kept = (
                f" {len(self.done)} judged rows are kept; run the same command to go on." if self.done else ""
            )
            raise type(stopped[0])(f"{stopped[0]}{kept}")

    def finish(self, rows: Sequence[Record]) -> None:
        """Write the output whole, and remove the partial file."""
        replace(self.partial, path=self.out).replace(rows)
        self.partial.path.unlink(missing_ok=True)

    def summary(self, rows: int, max_ungraded: float) -> dict[str, Any]:
        """The counts of a pass over that many rows. Warns of those not judged, and fails if they are many."""
        causes = Counter(self.errors.values())
        rest = f"The others are in {self.out}; the same command tries only these again."
        if warning := check_ungraded(causes, rows, max_ungraded, "rows", rest):
            log.warning(f"{warning} {rest}")
        counts = {"rows": rows, "ungraded": causes.total(), "errors": dict(causes.most_common(5))}
        return {"out": str(self.out), **counts}

    def _keep(self, outcomes: Mapping[int, Outcome]) -> None:
        self.errors |= {index: why for index, why in outcomes.items() if isinstance(why, str)}
        judged = {i: self.annotated(i, fields) for i, fields in outcomes.items() if isinstance(fields, dict)}
        if judged:
            self.partial.append(*judged.values())
        self.done |= judged

    def _read(self, path: Path) -> list[tuple[int, Record]]:
        indexes, inputs = {key: index for index, key in enumerate(self._ids)}, set(self._hashes)
        try:
            rows = Journal(path).read(strict=path == self.out)
            return [(indexes[row[STAMP]["id"]], row) for row in rows if digest(row) not in inputs]
        except (ValueError, KeyError, TypeError):
            raise InputError(
                f"{path} holds rows from another input, judge or rubric, and is never overwritten. "
                "Pick another --out, or remove it."
            ) from None


def check_apart(source: str | Path, out: Path) -> None:
    """Refuse an output that is the input file."""
    path = Path(source).expanduser()
    if path.exists() and out.exists() and path.samefile(out):
        raise InputError(f"--out is the input file {source}, which is never overwritten. Pick another --out.")
