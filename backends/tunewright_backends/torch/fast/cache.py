"""Keys and values by token prefix: shared within a group, and kept across turns, examples and requests."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch

from tunewright_backends.torch.fast import heap
from tunewright_backends.torch.fast.tiles import Slots

Edge = tuple[int | str | None, int]  # the parent's slot, or the adapter for a first token; and the token
NO_SLOTS: Slots = np.empty(0, np.int64)
FIRST_GPU_SLOTS = 1 << 15  # each time that it grows, the CUDA graphs are captured again
MOST_KEPT_SLOTS = 1 << 17  # each also takes some hundred bytes of Python objects
REPEATED_SHARE = 0.25  # of the computed tokens. If more had been evicted earlier, the cache is too small.


class PrefixCache:
    """A key-value cache in the form of a prefix tree, with one slot for each token.

    It keeps `least_bytes`, and up to `most_bytes` once evicted tokens come back. Past that it grows only for
    replies that are still being sampled.
    """

    def __init__(self, layers: int, slot: torch.Tensor, least_bytes: int, most_bytes: int) -> None:
        """`slot` has the shape, type and device of one token's key and value in one layer."""
        self._slot = slot
        self._layers = layers
        self._most = min(most_bytes // (layers * slot.nbytes), MOST_KEPT_SLOTS)
        self._kept = min(least_bytes // (layers * slot.nbytes), self._most)
        # After a clear it takes this size at once, and so is not copied in every step.
        self._largest = min(self._kept, FIRST_GPU_SLOTS) if slot.is_cuda else 0
        self.clear()

    @property
    def slots(self) -> int:
        return len(self.tensors[0])

    def clear(self, keeps_memory: bool = False) -> None:
        if not keeps_memory:
            self.tensors = [self._slot.new_empty(0, *self._slot.shape) for _ in range(self._layers)]
        self.states: dict[int, torch.Tensor] = {}  # the final state, of the slots that logits were wanted for
        self._children: dict[Edge, int] = {}
        self._edges: dict[int, Edge] = {}
        self._hashes: dict[int | str | None, int] = {}  # of the prefix that ends in each slot
        self._evicted: OrderedDict[int, None] = OrderedDict()  # such hashes, oldest first
        self._added = self._repeated = 0  # tokens, since room was last made
        self._free = list(range(self.slots - 1, -1, -1))
        self._last_used = np.zeros(self.slots, np.int64)
        self._now = 0
        self._live: Callable[[], Iterable[Slots]] = list

    def begin_step(self, live: Callable[[], Iterable[Slots]]) -> None:
        """Start a decoding step.

        The paths that `live` gives, and all that this step finds or adds, are safe from eviction.
        """
        self._now += 1
        self._live = live

    def find(self, adapter: str | None, path: Slots, tokens: Sequence[int]) -> Slots:
        """Return `path`, extended by as many of `tokens` as are in the cache."""
        found: list[int] = []
        parent = int(path[-1]) if len(path) else adapter
        for token in tokens:
            if (parent, token) not in self._children:
                break
            parent = self._children[parent, token]
            found.append(parent)
        return self._extended(path, found)

    def add(self, adapter: str | None, path: Slots, tokens: Sequence[int]) -> Slots:
        """`path`, extended by new slots for `tokens`, which the caller then fills."""
        return self.adopt(adapter, path, tokens, self.take(len(tokens)))

    def take(self, count: int) -> Slots:
        """Slots outside the tree, which are the caller's until the tree adopts them."""
        if len(self._free) < count:
            self._make_room(count)
        taken = self._free[: -count - 1 : -1]
        del self._free[len(self._free) - count :]
        return np.array(taken, np.int64)

    def adopt(self, adapter: str | None, path: Slots, tokens: Sequence[int], slots: Slots) -> Slots:
        """`path`, extended by a token for each of `slots`. A slot is freed if the tree has its token."""
        added: list[int] = []
        parent = int(path[-1]) if len(path) else adapter
        for token, offered in zip(tokens, slots.tolist(), strict=False):
            slot = self._children.setdefault((parent, token), offered)
            if slot == offered:
                self._edges[slot] = parent, token
                self._hashes[slot] = hash((self._hashes.get(parent, parent), token))
                self._repeated += self._hashes[slot] in self._evicted
            else:
                self._free.append(offered)
            added.append(parent := slot)
        self._added += len(added)
        return self._extended(path, added)

    def _extended(self, path: Slots, slots: list[int]) -> Slots:
        path = np.concatenate([path, np.array(slots, np.int64)])
        self._last_used[path] = self._now
        return path

    def _make_room(self, needed: int) -> None:
        size = self.slots
        if self._repeated > REPEATED_SHARE * self._added:
            self._kept = min(max(2 * size, self._kept), self._most)
        self._added = self._repeated = 0
        if size >= self._kept:
            self._evict(needed + size // 4)
        if len(self._free) < needed + size // 8:
            grown = max(size + needed + size // 4, min(2 * size + 1024, self._kept), self._largest)
            for layer, old in enumerate(self.tensors):
                self.tensors[layer] = old.new_empty(grown, *old.shape[1:])
                self.tensors[layer][:size] = old
            self._largest = grown  # only now, or a size that did not fit would be asked for ever after
            self._last_used = np.pad(self._last_used, (0, grown - size))
            self._free += range(grown - 1, size - 1, -1)
            if size and self._slot.is_cpu:
                heap.release_freed_memory()

    def _evict(self, count: int) -> None:
        """Free the least recently used slots.

        A parent is used whenever its child is, so a cut by age leaves no orphan.
        """
        for path in self._live():
            self._last_used[path] = self._now
        ages = np.sort(self._last_used[list(self._edges)])[:count]
        newest = min(ages.max(initial=0), self._now - 1)
        for slot in [slot for slot in self._edges if self._last_used[slot] <= newest]:
            del self._children[self._edges.pop(slot)]
            self.states.pop(slot, None)
            self._evicted[self._hashes.pop(slot)] = None
            self._free.append(slot)
        while len(self._evicted) > self._most:
            self._evicted.popitem(last=False)
