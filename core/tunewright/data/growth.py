"""Keeping rows on the sides that an earlier run gave them, when the file has changed since."""

import logging
from collections import Counter
from collections.abc import Callable, Collection, Sequence

from tunewright.base.earlier_split import EarlierSplit, row_key
from tunewright.base.episodes import Example, Split
from tunewright.base.files import file_hash
from tunewright.data.sources import source_files

log = logging.getLogger(__name__)

Sides = dict[int, Split]  # by a row's place in the file
Shares = dict[Split, float]  # of the sides that are held out of the file
Divide = Callable[[Sequence[int], Shares], Sides]  # the usual split of the rows at some places
LONGEST_HELD_OUT_TAIL = 12  # rows; with the usual shares, one file in billions ends on more


def earlier_sides(
    earlier: EarlierSplit, rows: Sequence[Example], source: str, divide: Divide, shares: Shares
) -> Sides:
    """The sides of the rows that the earlier run had. Empty if the file is to be split as usual."""
    if earlier.sides:
        sides = {at: side for at, row in enumerate(rows) if (side := earlier.sides.get(row_key(row)))}
        if not (sides or earlier.grows):
            log.warning(f"{source} has none of the rows that {earlier.run} had, so it is split anew.")
        return sides
    trained = {at for at, row in enumerate(rows) if row.fingerprint() in earlier.trained_rows}
    if not trained or all(file_hash(file) in earlier.data_hashes for file in source_files(source)):
        return {}
    # If rows were only appended, some start of the file is split just as the run split it.
    for length in range(max(trained) + 1, min(max(trained) + 1 + LONGEST_HELD_OUT_TAIL, len(rows)) + 1):
        sides = divide(range(length), shares)
        if all(sides[at] == "train" for at in trained):
            return sides
    # Otherwise the held-out rows are drawn from those that it was not trained on.
    unseen = [at for at in range(len(rows)) if at not in trained]
    raised = {side: share * len(rows) / max(len(unseen), 1) for side, share in shares.items()}
    return divide(unseen, raised) | dict.fromkeys(trained, "train")


def with_new_rows(
    earlier: EarlierSplit, old: Sides, groups: Collection[list[int]], divide: Divide, shares: Shares
) -> Sides:
    """The side of every row. A new row joins the old ones of its group, which share a prompt or a cluster."""
    sides: Sides = {}
    new: list[int] = []
    for group in groups:
        known: set[Split] = {old[at] if old[at] in shares else "train" for at in group if at in old}
        # A new row may tie two sides together, and nothing that was learned from may become a test row.
        if known:
            side = min(known, key=["train", "validation", "test"].index)
            sides |= dict.fromkeys(group, side)
        else:
            new += group
    if not new:
        return sides
    counts, total = Counter(sides.values()), len(sides) + len(new)
    lacking = {side: share * total - counts[side] for side, share in shares.items() if earlier.grows}
    fate = "divided among the splits" if earlier.grows else "not held out"
    log.info(f"The rows that {earlier.run} held out stay held out. New rows ({len(new):,}) are {fate}.")
    return sides | divide(new, {side: count / len(new) for side, count in lacking.items() if count >= 1})
