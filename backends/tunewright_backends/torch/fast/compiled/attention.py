"""Rotary embeddings and attention over a tree of tokens, as the kernels of attention.cpp."""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tunewright_backends.torch.fast.attention import CPU_TILE, Heads
from tunewright_backends.torch.fast.compiled.library import Kernels
from tunewright_backends.torch.fast.tiles import Span, tiles


class Layout(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in ("tile_count", "heads", "key_heads", "size")),
        *((name, ctypes.c_void_p) for name in ("tiles", "slots", "masks")),
        ("scale", ctypes.c_float),
    )


class CompiledAttention:
    """The plan of one pass. It is called like `Attention`."""

    LANES = 16  # a head's size must be a multiple of the widest vector

    def __init__(
        self, spans: Sequence[Span], heads: Heads, cos: Tensor, sin: Tensor, kernels: Kernels
    ) -> None:
        self.heads, self.kernels = heads, kernels
        self.cos, self.sin = cos.contiguous(), sin.contiguous()
        planned = tiles(spans, CPU_TILE)
        slots = np.empty(sum(tile.keys for tile in planned), np.int64)
        masks = np.zeros(sum(tile.queries * tile.keys for tile in planned), bool)
        rows, key, pair = [], 0, 0
        for tile in planned:
            rows.append((tile.first, tile.queries, key, tile.keys, pair))
            mask = masks[pair : pair + tile.queries * tile.keys].reshape(tile.queries, tile.keys)
            tile.fill(slots[key : key + tile.keys], mask, heads.window)
            key, pair = key + tile.keys, pair + mask.size
        self.slots = torch.from_numpy(slots)
        self._arrays = np.array(rows, np.int64), slots, masks  # kept alive for the layout's pointers
        pointers = (array.ctypes.data for array in self._arrays)
        self.layout = Layout(len(planned), heads.queries, heads.keys, heads.size, *pointers, heads.scale)

    def __call__(self, projected: Tensor, cache: Tensor | None, slots: Tensor) -> Tensor:
        if torch.is_grad_enabled():
            result: Tensor = _Differentiable.apply(projected, self)
            return result
        return self.attend(self.rotate("rotary", projected, torch.float32), cache, slots)

    def rotate(self, kernel: str, x: Tensor, dtype: torch.dtype) -> Tensor:
        heads, result = self.heads, torch.empty_like(x, dtype=dtype)
        turned = (heads.queries + heads.keys) * heads.size
        self.kernels(kernel, x, result, self.cos, self.sin, *x.shape, turned, heads.size)
        return result

    def attend(self, rotated: Tensor, cache: Tensor | None = None, slots: Any = None) -> Tensor:
        width = self.heads.queries * self.heads.size
        memory = rotated[:, width:]
        if cache is not None:
            memory = cache.flatten(1).index_copy_(0, slots, memory[: slots.shape[0]])
        result = torch.zeros(rotated.shape[0], width, dtype=self.kernels.dtype)  # padding stays zero
        self.kernels("attend", self.layout, rotated, memory, memory.stride(0), result)
        return result


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, projected: Tensor, attention: CompiledAttention) -> Tensor:
        ctx.attention = attention
        ctx.save_for_backward(projected)
        return attention.attend(attention.rotate("rotary", projected, torch.float32))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        [projected], attention = ctx.saved_tensors, ctx.attention
        rotated = attention.rotate("rotary", projected, torch.float32)
        of_rotated = torch.zeros_like(rotated)
        of_memory = of_rotated[:, grad.shape[1] :]
        of_read = of_memory.new_zeros(len(attention.slots), of_memory.shape[1])
        attention.kernels(
            "attend_backward", attention.layout, rotated, grad.contiguous(), of_rotated, of_read
        )
        of_memory.index_add_(0, attention.slots, of_read)
        return attention.rotate("rotary_backward", of_rotated, projected.dtype), None
