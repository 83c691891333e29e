"""Which keys each query of a token tree reads.

Queries whose paths overlap form a tile, which reads the shared keys once.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Slots = NDArray[np.int64]  # where the keys and values of a sequence's tokens are kept

KEY_COST = 4  # of fetching a key, in query-key pairs


class Span(NamedTuple):
    """A path of tokens through the prefix tree. Those in `path[start:]` are the queries."""

    path: Slots
    start: int


def common_length(first: Slots, second: Slots) -> int:
    size = min(len(first), len(second))
    differences = np.flatnonzero(first[:size] != second[:size])
    return int(differences[0]) if len(differences) else size


def cost(queries: int, keys: int) -> int:
    return keys * (queries + KEY_COST)


@dataclass
class Tile:
    first: int  # the index of its first query
    queries: int = 0
    keys: int = 0
    spans: list[tuple[Span, int]] = field(default_factory=list)  # each with the keys it shares with the last

    def fill(self, keys: Slots, mask: NDArray[np.bool_], window: int | None) -> None:
        """Write the tile's keys, and which of them each query sees: at most the last `window` of its path."""
        columns, query, used = np.empty(0, np.int64), 0, 0
        for (path, start), shared in self.spans:
            added, count = len(path) - shared, len(path) - start
            keys[used : used + added] = path[shared:]
            columns = np.concatenate([columns[:shared], np.arange(used, used + added)])
            distance = np.arange(start, len(path))[:, None] - np.arange(len(path))
            mask[query : query + count, columns] = (distance >= 0) & (distance < (window or len(path)))
            query, used = query + count, used + added
        # Padding repeats what is real, since an unwritten slot or an empty row could give NaN.
        keys[used:], mask[query:, 0] = keys[0], True


def tiles(spans: Sequence[Span], longest: int) -> list[Tile]:
    made = [Tile(0)]
    for whole, begin in spans:
        for start in range(begin, len(whole), longest):
            tile, path = made[-1], whole[: start + longest]
            shared = common_length(tile.spans[-1][0].path, path) if tile.spans else 0
            queries = len(path) - start
            together = cost(tile.queries + queries, tile.keys + len(path) - shared)
            if together > cost(tile.queries, tile.keys) + cost(queries, len(path)):
                tile, shared = Tile(tile.first + tile.queries), 0
                made.append(tile)
            tile.spans.append((Span(path, start), shared))
            tile.queries += queries
            tile.keys += len(path) - shared
    return made
