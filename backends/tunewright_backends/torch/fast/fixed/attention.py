"""Attention whose layout is data on the device, in plain torch. The kernels are checked against these."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from tunewright_backends.torch.fast.attention import Heads, RotaryAttention


class TableAttention(RotaryAttention):
    """For sampling. Each token reads the cache slots in its row of `table`, up to its own position."""

    def __init__(
        self, table: Tensor, rows: Tensor, positions: Tensor, heads: Heads, cos: Tensor, sin: Tensor
    ) -> None:
        super().__init__(heads, cos, sin)
        distance = positions[:, None] - torch.arange(table.shape[1], device=table.device)
        self.seen = (distance >= 0) & (distance < (heads.window or table.shape[1]))
        # An unwritten slot could hold NaN, so a token reads its own in place of those it does not see.
        self.slots = table[rows].where(self.seen, table[rows, positions][:, None])

    def attend(self, queries: Tensor, memory: Tensor) -> Tensor:
        keys, values = memory[self.slots].transpose(1, 3).unbind(2)
        grouped = queries.unflatten(1, (self.heads.keys, -1))
        seen = self.seen[:, None, None]
        return scaled_dot_product_attention(grouped, keys, values, seen, scale=self.heads.scale).flatten(1)


class TreeAttention(RotaryAttention):
    """For training. Tokens come depth first, so token n is read by those from n up to `ends[n]`."""

    def __init__(self, ends: Tensor, positions: Tensor, heads: Heads, cos: Tensor, sin: Tensor) -> None:
        super().__init__(heads, cos, sin)
        index = torch.arange(len(ends), device=ends.device)
        near = positions[:, None] - positions < (heads.window or len(ends))
        self.seen = (index[:, None] >= index) & (index[:, None] < ends) & near

    def attend(self, queries: Tensor, memory: Tensor) -> Tensor:
        query, key, value = (part.transpose(0, 1)[None] for part in (queries, *memory.unbind(1)))
        attended = scaled_dot_product_attention(
            query, key, value, self.seen, scale=self.heads.scale, enable_gqa=True
        )
        return attended[0].transpose(0, 1).flatten(1)
