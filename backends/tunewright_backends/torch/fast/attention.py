"""Attention over a tree of tokens. Each query reads its own path; most masked pairs are never computed.

Queries whose paths overlap form a tile, which reads the shared keys once. Tiles of like size form a batch,
which is one call of the fused kernel.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Slots = NDArray[np.int64]  # where the keys and values of a sequence's tokens are kept

# Costs, in query-key pairs.
KEY_COST = 4  # of fetching a key
CPU_CALL_COST = 3_000
ACCELERATOR_CALL_COST = 1_000_000
# Shorter tiles skip more of the causal mask; longer ones fetch their keys less often.
CPU_TILE, ACCELERATOR_TILE = 128, 1024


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

    def fill(self, keys: Slots, mask: NDArray[np.bool_]) -> None:
        columns, query, used = np.empty(0, np.int64), 0, 0
        for (path, start), shared in self.spans:
            added, count = len(path) - shared, len(path) - start
            keys[used : used + added] = path[shared:]
            columns = np.concatenate([columns[:shared], np.arange(used, used + added)])
            mask[query : query + count, columns] = (
                np.arange(len(path)) <= np.arange(start, len(path))[:, None]
            )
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


def batches(pending: Sequence[Tile], call_cost: int) -> Iterator[list[Tile]]:
    """Group tiles into batches. A tile joins a batch while the padding costs less than a call of its own."""
    batch: list[Tile] = []
    queries = keys = 0
    for tile in sorted(pending, key=lambda tile: (tile.queries, tile.keys)):
        padded = (len(batch) + 1) * cost(tile.queries, max(keys, tile.keys))
        if batch and padded > len(batch) * cost(queries, keys) + cost(tile.queries, tile.keys) + call_cost:
            yield batch
            batch, keys = [], 0
        batch.append(tile)
        queries, keys = tile.queries, max(keys, tile.keys)
    yield batch


class Attention:
    """The plan of one pass, which every layer follows. Queries come in the order of their spans."""

    def __init__(self, spans: Sequence[Span], sharing: int, dtype: torch.dtype, device: torch.device) -> None:
        """`sharing` query heads read each key head."""
        on_cpu = device.type == "cpu"
        planned = tiles(spans, CPU_TILE if on_cpu else ACCELERATOR_TILE)
        order = np.empty(planned[-1].first + planned[-1].queries, np.int64)
        self.calls: list[tuple[int, Tensor]] = []
        self.keys: list[Tensor | slice] = []
        all_queries, done = [], 0
        for batch in batches(planned, CPU_CALL_COST if on_cpu else ACCELERATOR_CALL_COST):
            height, width = max(tile.queries for tile in batch), max(tile.keys for tile in batch)
            keys, mask = np.empty((len(batch), width), np.int64), np.zeros((len(batch), height, width), bool)
            for tile, its_keys, its_mask in zip(batch, keys, mask, strict=True):
                tile.fill(its_keys, its_mask)
                all_queries.append(tile.first + np.arange(height).clip(max=tile.queries - 1))
                order[tile.first : tile.first + tile.queries] = done + np.arange(tile.queries)
                done += height
            if len(batch) == 1 and (np.diff(np.sort(keys[0])) == 1).all():  # read in place, without a copy
                self.keys.append(slice(keys.min(), keys.max() + 1))
                mask = mask.take(keys[0].argsort(), -1)
            else:
                self.keys.append(torch.from_numpy(keys.ravel()).to(device))
            bias = torch.where(torch.from_numpy(mask).to(device), 0, -torch.inf).to(dtype)
            self.calls.append((len(batch) * height, bias.repeat_interleave(sharing, 1)[:, None]))
        self.queries = torch.from_numpy(np.concatenate(all_queries)).to(device)
        self.order = torch.from_numpy(order).to(device)

    def __call__(self, queries: Tensor, memory: Tensor) -> Tensor:
        """Compute attention.

        Queries are (tokens, heads, size), and `memory` is (slots, keys or values, key heads, size).
        """
        key_heads, size = memory.shape[2:]
        parts = queries.index_select(0, self.queries).split([count for count, _ in self.calls])
        outputs = []
        for part, slots, (count, bias) in zip(parts, self.keys, self.calls, strict=True):
            tiles = len(bias)
            read = memory[slots] if isinstance(slots, slice) else memory.index_select(0, slots)
            keys, values = read.view(tiles, -1, 2, key_heads, size).unbind(2)
            # The heads that share a key head pose as further queries, so that no key is repeated.
            stacked = part.view(tiles, count // tiles, key_heads, -1).transpose(1, 2)
            output = torch.nn.functional.scaled_dot_product_attention(
                stacked.reshape(tiles, key_heads, -1, size),
                keys.transpose(1, 2),
                values.transpose(1, 2),
                bias,
            )
            outputs.append(output.reshape(stacked.shape).transpose(1, 2).reshape(count, -1))
        return (torch.cat(outputs) if len(outputs) > 1 else outputs[0]).index_select(0, self.order)
