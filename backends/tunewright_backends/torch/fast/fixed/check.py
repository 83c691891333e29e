"""The Triton kernels, once they have given torch's results on this device for this model's sizes."""

import logging
from collections.abc import Iterator
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from tunewright import InputError
from tunewright_backends.torch.fast.attention import Heads
from tunewright_backends.torch.fast.compiled import CompiledGate, CompiledNorm
from tunewright_backends.torch.fast.families import Family
from tunewright_backends.torch.fast.fixed import attention as plain
from tunewright_backends.torch.fast.steps import Gate, Norm, Step

log = logging.getLogger(__name__)

TOKENS, PROMPT, REPLY = 128, 40, 44  # a tree of one prompt and two replies
TOLERANCE = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 3e-2}


class TritonKernels:
    """Called like the CPU's `Kernels`. `attention` has the twins of the classes in attention.py."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.attention = import_module(f"{__package__}.kernels")

    def __call__(self, name: str, *arguments: Any) -> None:
        self.attention.run_step(name, *arguments)


def triton_kernels(network: Any, wanted: bool | None) -> TritonKernels | None:
    """The kernels, unless they are unwanted or, when nobody insists on them, do not work here."""
    if wanted is False:
        return None
    try:
        kernels = TritonKernels(network.dtype)
        pairs = zip(_results(network, kernels), _results(network, None), strict=True)
        gaps = [(ours.float() - due).norm() / due.float().norm() for ours, due in pairs]
        if all(gap < TOLERANCE[network.dtype] for gap in gaps):
            return kernels
        cause = "their results differ from torch's"
    except Exception as error:  # Triton is missing, or lacks a C compiler, or this GPU is too old for it
        cause = f"Triton did not run them ({repr(error)[:200]})"
    if wanted:
        raise InputError(f"The kernels cannot be used: {cause}. Leave out backend.kernels.")
    log.warning(f"Running without the GPU kernels and CUDA graphs, and so more slowly: {cause}.")
    return None


def _results(network: Any, kernels: TritonKernels | None) -> Iterator[Tensor]:
    generator = torch.Generator().manual_seed(0)

    def noise(*shape: int, dtype: torch.dtype = network.dtype) -> Tensor:
        return torch.randn(shape, generator=generator).to(network.device, dtype)

    width, family = network.config.hidden_size, Family(network)
    norm = Norm(noise(width), 1e-6)
    steps: list[Step] = [CompiledNorm(norm, kernels), CompiledGate(kernels)] if kernels else [norm, Gate()]
    for step, x in zip(steps, [noise(4, width, dtype=torch.float32), noise(4, 2 * width)], strict=True):
        yield step(x)
        yield step.backward(x, noise(4, width))
    for heads in dict.fromkeys(family.heads(layer.self_attn) for layer in network.model.layers):
        angles = noise(TOKENS, heads.size // 2, dtype=torch.float32).repeat(1, 2)
        projected = noise(TOKENS, (heads.queries + 2 * heads.keys) * heads.size)
        yield from _attended(kernels.attention if kernels else plain, heads, projected, angles)


def _attended(attention: Any, heads: Heads, projected: Tensor, angles: Tensor) -> Iterator[Tensor]:
    slots, rotary = torch.arange(TOKENS, device=angles.device), (heads, angles.cos(), angles.sin())
    rows = (slots >= PROMPT + REPLY).long()
    positions, ends = (
        slots - REPLY * rows,
        torch.where((slots >= PROMPT) & (rows == 0), PROMPT + REPLY, TOKENS),
    )
    table = torch.stack([slots, torch.where(slots < PROMPT, slots, slots + REPLY) % TOKENS])
    cache = projected.new_empty(TOKENS, 2, heads.keys, heads.size)
    yield attention.TableAttention(table, rows, positions, *rotary)(projected, cache, slots)
    with torch.enable_grad():
        attended = attention.TreeAttention(ends, positions, *rotary)(projected.requires_grad_(), None, slots)
        [gradient] = torch.autograd.grad(attended, projected, attended.detach())
    yield from (attended.detach(), gradient)
