"""Calling the Triton kernels. Importing this module imports Triton."""

from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from tunewright_backends.torch.fast.attention import Heads
from tunewright_backends.torch.fast.fixed import attention_kernels, step_kernels


def run_step(name: str, *arguments: Any) -> None:
    """Run a kernel of `step_kernels`. The last two arguments are the number of rows and their width."""
    *rest, rows, width = arguments
    block = next_power_of_2(width) if name.startswith("norm") else 1024
    getattr(step_kernels, name)[rows, cdiv(width, block)](*rest, width, block)


class _Attention:
    def __init__(self, heads: Heads, cos: Tensor, sin: Tensor) -> None:
        self.heads, self.cos, self.sin = heads, cos.contiguous(), sin.contiguous()
        wide = max(16, next_power_of_2(heads.size))
        # So that it fits in shared memory, of which a GPU before Ampere has 64 KB.
        room = 128 if cos.is_cuda and torch.cuda.get_device_capability(cos.device) < (8, 0) else 256
        self.block = 64 if wide * heads.dtype.itemsize <= room else 32
        self.sizes = heads.queries, heads.keys, heads.size, wide, heads.window or 0, self.block

    def rotate(self, x: Tensor, direction: float = 1.0) -> Tensor:
        heads, result = self.heads, torch.empty_like(x)
        turned = (heads.queries + heads.keys) * heads.size
        run_step("rotary", x, result, self.cos, self.sin, direction, turned, heads.size, *x.shape)
        return result

    def launch(self, kernel: Any, programs: tuple[int, int], *arguments: Any) -> None:
        kernel[programs](*arguments, *self.sizes, num_stages=2)


class TableAttention(_Attention):
    """The twin of `attention.TableAttention`."""

    def __init__(
        self, table: Tensor, rows: Tensor, positions: Tensor, heads: Heads, cos: Tensor, sin: Tensor
    ) -> None:
        super().__init__(heads, cos, sin)
        self.layout = table, rows, positions

    def __call__(self, projected: Tensor, cache: Any, slots: Tensor) -> Tensor:
        heads, x, count = self.heads, self.rotate(projected), len(projected)
        result = x.new_empty(count, heads.queries * heads.size)
        cache.flatten(1).index_copy_(0, slots, x[:, result.shape[1] :])
        tile = max(self.block, next_power_of_2(heads.queries // heads.keys))
        arguments = x, cache, *self.layout, result, heads.scale, count, self.layout[0].shape[1], tile
        self.launch(attention_kernels.through_table, (count, heads.keys), *arguments)
        return result


class TreeAttention(_Attention):
    """The twin of `attention.TreeAttention`, for a multiple of 64 tokens. It skips unrelated blocks."""

    def __init__(self, ends: Tensor, positions: Tensor, heads: Heads, cos: Tensor, sin: Tensor) -> None:
        super().__init__(heads, cos, sin)
        starts = torch.arange(0, len(ends), self.block, device=ends.device)
        needed = (starts <= starts[:, None]) & (ends.view(-1, self.block).amax(1) > starts[:, None])
        blocks = needed.int().argsort(dim=1, descending=True, stable=True)
        self.layout = [part.int() for part in (ends, positions, blocks, needed.sum(1))]
        self.programs = len(starts), heads.queries

    def __call__(self, projected: Tensor, cache: Tensor | None, slots: Tensor) -> Tensor:
        result: Tensor = _Differentiable.apply(projected, self)
        return result


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, projected: Tensor, tree: TreeAttention) -> Tensor:
        heads, x = tree.heads, tree.rotate(projected)
        result = x.new_empty(len(x), heads.queries * heads.size)
        log_totals = x.new_empty(len(x), heads.queries, dtype=torch.float32)
        tree.launch(
            attention_kernels.over_tree, tree.programs, x, *tree.layout, result, log_totals, heads.scale
        )
        ctx.tree = tree
        ctx.save_for_backward(x, result, log_totals)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (x, result, log_totals), tree = ctx.saved_tensors, ctx.tree
        heads, of_x = tree.heads, torch.empty_like(x)
        shared = log_totals, grad.contiguous(), torch.empty_like(log_totals)
        of_memory = log_totals.new_empty(len(x), 2 * heads.keys, heads.queries // heads.keys, heads.size)
        to_queries, to_keys = attention_kernels.over_tree_to_queries, attention_kernels.over_tree_to_keys
        tree.launch(to_queries, tree.programs, x, *tree.layout, result, *shared, of_x, heads.scale)
        tree.launch(to_keys, tree.programs, x, *tree.layout[:2], *shared, of_memory, heads.scale)
        of_x[:, result.shape[1] :] = of_memory.sum(2).flatten(1)
        return tree.rotate(of_x, -1.0), None
