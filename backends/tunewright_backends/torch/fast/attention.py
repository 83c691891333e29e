"""Attention over a tree of tokens, in torch. Most masked pairs are never computed.

Tiles of like size form a batch, which is one call of the fused kernel.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tunewright_backends.torch.fast.tiles import Span, Tile, cost, tiles

CPU_CALL_COST, ACCELERATOR_CALL_COST = 3_000, 1_000_000  # in query-key pairs
# Shorter tiles skip more of the causal mask; longer ones fetch their keys less often.
CPU_TILE, ACCELERATOR_TILE = 128, 1024


class Heads(NamedTuple):
    """The attention heads of one kind of layer."""

    queries: int
    keys: int
    size: int
    scale: float
    dtype: torch.dtype
    window: int | None  # of sliding-window attention
    rope: str | None  # the kind of rotary embedding, in a model that has several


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


class RotaryAttention(ABC):
    """The plan of one pass, which every layer of a kind follows."""

    def __init__(self, heads: Heads, cos: Tensor, sin: Tensor) -> None:
        """`cos` and `sin` are transformers' rotary embeddings, with a row for each token and for padding."""
        self.heads = heads
        self.cos, self.sin = cos[:, None].to(heads.dtype), sin[:, None].to(heads.dtype, copy=True)
        self.sin[..., : heads.size // 2] *= -1

    def __call__(self, projected: Tensor, cache: Tensor | None, slots: Tensor) -> Tensor:
        """Attend with each token's queries, keys and values, which stand side by side in `projected`.

        Keys and values go into `slots` of the cache. Without a cache, a token's slot is its index.
        """
        heads = self.heads
        projected = projected.to(heads.dtype).view(len(projected), -1, heads.size)
        turned, values = projected.split([heads.queries + heads.keys, heads.keys], 1)
        turned = torch.addcmul(turned * self.cos, turned.roll(heads.size // 2, -1), self.sin)
        queries, keys = turned.split([heads.queries, heads.keys], 1)
        memory = torch.stack([keys, values], 1)[: len(slots)]
        return self.attend(queries, memory if cache is None else cache.index_copy_(0, slots, memory))

    @abstractmethod
    def attend(self, queries: Tensor, memory: Tensor) -> Tensor:
        """`memory` has the key heads and the value heads of each slot."""


class Attention(RotaryAttention):
    """Attention in tiles. Queries come in the order of their spans."""

    def __init__(self, spans: Sequence[Span], heads: Heads, cos: Tensor, sin: Tensor) -> None:
        super().__init__(heads, cos, sin)
        device, dtype = cos.device, heads.dtype
        on_cpu = device.type == "cpu"
        planned = tiles(spans, CPU_TILE if on_cpu else ACCELERATOR_TILE)
        order = np.zeros(len(cos), np.int64)
        self.calls: list[tuple[int, Tensor]] = []
        self.keys: list[Tensor | slice] = []
        all_queries, done = [], 0
        for batch in batches(planned, CPU_CALL_COST if on_cpu else ACCELERATOR_CALL_COST):
            height, width = max(tile.queries for tile in batch), max(tile.keys for tile in batch)
            keys, mask = np.empty((len(batch), width), np.int64), np.zeros((len(batch), height, width), bool)
            for tile, its_keys, its_mask in zip(batch, keys, mask, strict=True):
                tile.fill(its_keys, its_mask, heads.window)
                all_queries.append(tile.first + np.arange(height).clip(max=tile.queries - 1))
                order[tile.first : tile.first + tile.queries] = done + np.arange(tile.queries)
                done += height
            if len(batch) == 1 and (np.diff(np.sort(keys[0])) == 1).all():  # read in place, without a copy
                self.keys.append(slice(keys.min(), keys.max() + 1))
                mask = mask.take(keys[0].argsort(), -1)
            else:
                self.keys.append(torch.from_numpy(keys.ravel()).to(device))
            bias = torch.where(torch.from_numpy(mask).to(device), 0, -torch.inf).to(dtype)
            self.calls.append(
                (len(batch) * height, bias.repeat_interleave(heads.queries // heads.keys, 1)[:, None])
            )
        self.queries = torch.from_numpy(np.concatenate(all_queries)).to(device)
        self.order = torch.from_numpy(order).to(device)

    def attend(self, queries: Tensor, memory: Tensor) -> Tensor:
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
                scale=self.heads.scale,
            )
            outputs.append(output.reshape(stacked.shape).transpose(1, 2).reshape(count, -1))
        return (torch.cat(outputs) if len(outputs) > 1 else outputs[0]).index_select(0, self.order)
