"""Which rows teach, which choose, and which are only reported. A row keeps the side that a run gave it."""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from tunewright.base.earlier_split import EarlierSplit
from tunewright.base.episodes import Example, Split
from tunewright.base.errors import InputError
from tunewright.base.files import file_hash
from tunewright.base.related import find_groups, is_related, related_keys
from tunewright.base.seeds import derive_seed
from tunewright.base.settings import Settings
from tunewright.data.examples import Survey
from tunewright.data.reader import own_splits
from tunewright.data.sources import source_files
from tunewright.records import migrate

log = logging.getLogger(__name__)

Splits = dict[Split, list[Example]]
Sides = dict[int, Split]  # by a row's place in its file
Shares = dict[Split, float]  # of the sides that are held out of a file
IsDue = Callable[[int, int, float, int], bool]  # of a side's rows, a group's, the side's share and all so far
Label = Callable[[Example], str | None]

TEST_SHARE = 0.1
VALIDATION_SHARE = 0.05
SIDES: tuple[Split, ...] = ("train", "validation", "test")
OVERRIDE = "-o group=COLUMN names the column of ids, and -o group=none relates only repeated prompts."


def file_splits(
    settings: Settings,
    read: Callable[[str], Sequence[Example]],
    label: Label | None = None,
    *,
    test_share: float = TEST_SHARE,
    validation_share: float = VALIDATION_SHARE,
    marked: Callable[[Example], Split | None] = lambda _: None,
) -> Splits:
    """The splits that the user's files supply, each file read with `read`. Empty if there is no file.

    It warns of what `data check` would, and keeps related rows on one side. `marked` gives the side that a
    row's file has chosen for it, if any.
    """
    sources = split_sources(settings)
    splits: Splits = {side: list(read(source)) for side, source in sources.items()}
    for side, examples in splits.items():
        labels = Counter(name for example in examples if label and (name := label(example)))
        for warning in Survey(examples).warnings(labels):
            log.warning(f"{Path(sources[side]).name}: {warning}")
        if side != "train":
            _groups(examples, sources[side])
    if "train" not in splits:
        return splits
    if len({marked(row) or "train" for row in splits["train"]}) > 1:
        for side in ("validation", "test"):
            own = [row for row in splits["train"] if marked(row) == side]
            if own and side not in splits:
                splits[side], sources[side] = own, f"its {side} split"
            elif own and not stored_split(settings):
                log.warning(
                    f"{len(own):,} {side} rows of {sources['train']} are left out, "
                    f"as {sources[side]} takes their place."
                )
        splits["train"] = [row for row in splits["train"] if marked(row) in (None, "train")]
        if not splits["train"]:
            raise InputError(f"{sources['train']} marks no row as train. Add -o split_column=none.")
    splitter = Splitter(settings.split_seed, label or (lambda _: None), settings.earlier_split)
    for side, other in (("train", "test"), ("train", "validation"), ("validation", "test")):
        if side in splits and other in splits:
            splits[side] = splitter.unrelated(splits[side], splits[other], sources[side], sources[other])
    wanted: Shares = {"test": test_share, "validation": validation_share}
    shares = {side: share for side, share in wanted.items() if share and side not in splits}
    if not (rows := splitter.without_audits(splits.pop("train"), sources["train"])):
        raise InputError(
            f"All rows of {sources['train']} are of the audit's draw, which is never trained on. "
            "Add the file of the first training, and serve with a lower --audit."
        )
    parts = _parts(rows, splitter.first_file(rows, sources["train"], shares)) | splits
    for source in map(settings.locate, settings.more_data):
        every = read(source)
        if len(rows := [row for row in every if marked(row) in (None, "train")]) < len(every):
            log.warning(f"{len(every) - len(rows):,} rows of {source} are left out, as it holds them out.")
        rows = splitter.without_audits(rows, source)
        for side, added in splitter.added_file(rows, source, parts, wanted).items():
            parts[side] += added
    if splitter.fixed:
        parts["test"] = _unseen(parts)
    log.info("Rows: " + ", ".join(f"{len(examples):,} {side}" for side, examples in parts.items()))
    return parts


def is_audited(row: Mapping[str, Any]) -> bool | None:
    """For a row that `serve --record` wrote, whether it is in the random sample. None for any other row."""
    metadata = row.get("metadata") if "label_source" in row else None
    return metadata.get("audit") if isinstance(metadata, Mapping) else None


def stored_split(settings: Settings) -> EarlierSplit | None:
    """The split of the run that is resumed or evaluated, whose rows must stay as they were."""
    return earlier if (earlier := settings.earlier_split) and not earlier.grows else None


def split_sources(settings: Settings) -> dict[Split, str]:
    """Where each split is read from. A folder or Hub dataset may bring its own."""
    sources: dict[Split, str] = {}
    if settings.data:
        sources["train"] = data = settings.locate(settings.data)
        if "train" in (own := own_splits(data)):
            sources |= {side: f"{data}:{side}" for side in ("validation", "test") if side in own}
    if settings.test_data:
        test = settings.locate(settings.test_data)
        sources["test"] = f"{test}:test" if "test" in own_splits(test) else test
    return sources


@dataclass(frozen=True)
class Splitter:
    """Gives groups of related rows their sides."""

    seed: int
    label: Label
    earlier: EarlierSplit | None = None

    @property
    def fixed(self) -> bool:
        """Whether the split is a stored run's own, in which no row may change its side."""
        return self.earlier is not None and not self.earlier.grows

    def divide(
        self,
        rows: Sequence[Example],
        groups: Iterable[list[int]],
        shares: Shares,
        is_due: IsDue | None = None,
    ) -> Sides:
        """A seeded split, stratified by label, in which every label keeps a group in `train`.

        It depends on what the rows say and not on their order. A large group is held out as often as a small
        one, unless it would be far more than the side's share.
        """

        def order(group: list[int]) -> tuple[int, str]:
            name = min(_sort_key(rows[at]) for at in group)
            return derive_seed(self.seed, name), min(rows[at].system_text() for at in group)

        strata = defaultdict(list)
        for group in sorted(groups, key=order):
            strata[min(self.label(rows[at]) or "" for at in group)].append(group)
        places: dict[Split, list[int]] = {side: [] for side in SIDES}
        spare: list[list[int]] = []
        seen, total = 0, sum(len(group) for stratum in strata.values() for group in stratum)

        def lacks_rows(has: int, size: int, share: float, seen: int) -> bool:
            return has + 0.5 <= share * (seen - size + 1) and has + size / 2 <= share * total

        is_due = is_due or lacks_rows
        for _, (kept, *others) in sorted(strata.items()):
            places["train"] += kept
            seen += len(kept)
            for group in others:
                seen += len(group)
                due = (s for s, share in shares.items() if is_due(len(places[s]), len(group), share, seen))
                if side := next(due, None):
                    places[side] += group
                else:
                    spare.append(group)
        spare.sort(key=len, reverse=True)
        for side, share in shares.items():
            if share and spare and not places[side]:  # a small file still gets something to evaluate on
                places[side] += spare.pop()
        places["train"] += [at for group in spare for at in group]
        return {at: side for side in SIDES for at in places[side]}

    def first_file(self, rows: Sequence[Example], source: str, shares: Shares) -> Sides:
        """The side of every row. New rows fill what the earlier run's held-out sides lack."""
        groups, earlier = _groups(rows, source), self.earlier
        if earlier is None:
            return self.divide(rows, groups, shares)
        if earlier.sides:
            old = self._recorded(rows)
        else:
            hashes = map(file_hash, source_files(source))
            old = migrate.sides(
                earlier, rows, hashes, partial(self.divide, rows, is_due=migrate.is_due), shares
            )
        if not old:
            if self.fixed:
                log.warning(f"{source} has none of the rows that {earlier.run} had, so it is split anew.")
            return self.divide(rows, groups, shares)
        sides, new = self._kept({at: s if s in shares else "train" for at, s in old.items()}, groups)
        if not (count := sum(map(len, new))):
            return sides
        fate = "divided among the splits" if earlier.grows else "not held out"
        log.info(f"The rows that {earlier.run} held out stay held out. New rows ({count:,}) are {fate}.")
        had = Counter(sides.values())
        lacking = {side: share * len(rows) - had[side] for side, share in shares.items() if earlier.grows}
        return sides | self.divide(rows, new, {side: n / count for side, n in lacking.items() if n >= 1})

    def added_file(self, examples: Sequence[Example], source: str, parts: Splits, shares: Shares) -> Splits:
        """A further file is trained on, but for held-out rows of the labels that no other file has."""
        rows = self.unrelated(examples, [*parts["validation"], *parts["test"]], source, "the held-out rows")
        sides, new = self._kept(self._recorded(rows), _groups(rows, source))
        known = {None, *(self.label(example) for part in parts.values() for example in part)}
        by_label = defaultdict(list)
        for group in new:
            sides |= dict.fromkeys(group, "train")
            if not self.fixed and (labels := {self.label(rows[at]) for at in group} - known):
                by_label[min(map(str, labels))].append(group)
        trained = related_keys(parts["train"]) if by_label else frozenset()
        for groups in by_label.values():
            unseen = [group for group in groups if not any(is_related(rows[at], trained) for at in group)]
            sides |= self.divide(rows, unseen, shares)
        return _parts(rows, sides)

    def unrelated(
        self, rows: Sequence[Example], held_out: Sequence[Example], source: str, other: str
    ) -> list[Example]:
        """The rows that have no relative among the held-out ones, or that a stored run used all the same."""
        view = (
            migrate.prompt_only if self.fixed and self.earlier and not self.earlier.sides else lambda row: row
        )
        keys = related_keys(list(map(view, held_out)))
        used = {at for at, side in self._recorded(rows).items() if side != "test"} if self.fixed else set()
        kept = [row for at, row in enumerate(rows) if at in used or not is_related(view(row), keys)]
        if rows and not kept:
            raise InputError(
                f"Every row of {source} is in {other} too, or related to a row there. "
                f"Evaluate on other rows. {OVERRIDE}"
            )
        if count := len(rows) - len(kept):
            log.warning(f"{count:,} rows of {source} are left out, as they or related rows are in {other}.")
        return kept

    def without_audits(self, rows: Sequence[Example], source: str) -> list[Example]:
        """The rows but those of an audit's draw and their relatives, unless a stored run used them."""
        keys = related_keys([row for row in rows if is_audited(row.row)])
        used = self._recorded(rows) if self.fixed else {}
        kept = [row for at, row in enumerate(rows) if not keys or at in used or not is_related(row, keys)]
        if count := len(rows) - len(kept):
            log.info(f"{count:,} rows of {source} are of the audit's draw, and are kept for calibration.")
        return kept

    def _recorded(self, rows: Sequence[Example]) -> Sides:
        earlier = self.earlier
        return {at: side for at, row in enumerate(rows) if earlier and (side := earlier.side_of(row))}

    def _kept(self, old: Sides, groups: Iterable[list[int]]) -> tuple[Sides, list[list[int]]]:
        """The sides of the groups that hold old rows, and the other groups."""
        sides: Sides = {}
        new = []
        for group in groups:
            known = {old[at] for at in group if at in old}
            # A group may span two sides. It is then placed anew, unless its rows have been learned.
            if len(known) == 1 or (known and self.earlier and self.earlier.learned):
                sides |= dict.fromkeys(group, min(known, key=SIDES.index))
            else:
                new.append(group)
        return sides | old if self.fixed else sides, new


def _groups(rows: Sequence[Example], source: str) -> list[list[int]]:
    groups = find_groups(rows)
    if groups.reasons:
        log.info(f"{Path(source).name}: related rows stay together. {groups}. {OVERRIDE}")
    return groups.members


def _parts(rows: Sequence[Example], sides: Sides) -> Splits:
    return {side: [row for at, row in enumerate(rows) if sides[at] == side] for side in SIDES}


def _sort_key(example: Example) -> str:
    return example.prompt_key() if example.cluster is None else f"\0cluster {example.cluster}"


def _unseen(parts: Splits) -> list[Example]:
    """The test rows of a stored split, which may date from before related rows were kept together."""
    seen = related_keys([*parts["train"], *parts["validation"]])
    kept = [example for example in parts["test"] if not is_related(example, seen)]
    if count := len(parts["test"]) - len(kept):
        log.warning(
            f"{count:,} of the stored split's {len(parts['test']):,} test rows are left out, as related rows "
            "were trained or validated on. A new run keeps related rows on one side."
        )
    return kept
