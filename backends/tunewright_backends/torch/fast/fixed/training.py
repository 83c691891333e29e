"""A pass over a tree of tokens in fixed shape. A short one is replayed, forward and backward."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from tunewright_backends.torch.fast.decoder import Decoder
from tunewright_backends.torch.fast.fixed.graphs import Graphs, fixed_size, upload
from tunewright_backends.torch.fast.layer import Loras
from tunewright_backends.torch.fast.tiles import Span

FEWEST_TOKENS = 64  # a block of the attention kernels
MOST_REPLAYED_TOKENS = 4096  # with more, the GPU takes longer than Python takes to launch the work


class FixedPasses:
    def __init__(self, decoder: Decoder, attention: Any, most_tokens: int) -> None:
        """`most_tokens` is the longest pass whose activations the graphs may hold on to."""
        self.decoder, self.attention = decoder, attention
        self.graphs = Graphs(decoder.device, "Training")
        self._most_tokens = min(most_tokens, MOST_REPLAYED_TOKENS)
        self._largest = 0
        self._leaves = WeakTensorKeyDictionary()

    def __call__(
        self, tokens: Sequence[int], spans: Sequence[Span], adapter: str | None, loras: Loras, recompute: bool
    ) -> Tensor:
        """The final state of every token, then those of the padding."""
        size = max(fixed_size(len(tokens)), FEWEST_TOKENS)
        layout = torch.from_numpy(tree_layout(tokens, spans, size))
        if recompute or self.graphs.failure or size > self._most_tokens:
            return self._forward(loras, upload(layout, self.decoder.device), recompute)
        if size > self._largest:  # smaller passes can reuse a larger one's memory, but not the reverse
            self.graphs.clear()
            self._largest = size
        key = adapter, size
        if not torch.is_grad_enabled():
            return self.graphs((key, "score"), partial(self._forward, loras), layout)
        states = self.graphs((key, "forward"), partial(self._forward_from_leaves, loras), layout)
        backward = partial(self.graphs, (key, "backward"), partial(self._backward, states))
        result: Tensor = _Replayed.apply(states.detach(), backward, *_parameters(loras))
        return result

    def _forward(self, loras: Loras, layout: Tensor, recompute: bool = False) -> Tensor:
        tokens, positions, ends = layout
        attention = partial(self.attention, ends, positions)
        slots = torch.arange(len(tokens), device=tokens.device)
        return self.decoder.run(tokens, positions, slots, attention, loras, checkpointing=recompute)

    def _forward_from_leaves(self, loras: Loras, layout: Tensor) -> Tensor:
        """Autograd ties a parameter to the stream of its first use, so a capture gets stand-ins."""
        own = {
            part: lora and replace(lora, parameters=[p.detach().requires_grad_() for p in lora.parameters])
            for part, lora in loras.items()
        }
        states = self._forward(own, layout)
        self._leaves[states] = _parameters(own)
        return states

    def _backward(self, states: Tensor, grad: Tensor) -> Tensor:
        # The plain run leaves the activations to the capture that follows it.
        keeps = not self.graphs.is_capturing
        gradients = torch.autograd.grad(states, self._leaves[states], grad, retain_graph=keeps)
        return torch.cat([gradient.flatten() for gradient in gradients])


class _Replayed(torch.autograd.Function):
    """Joins the states from one graph to the parameters, through the graph of the backward pass."""

    @staticmethod
    def forward(
        ctx: Any, states: Tensor, backward: Callable[[Tensor], Tensor], *parameters: Tensor
    ) -> Tensor:
        ctx.run_backward, ctx.shapes = backward, [parameter.shape for parameter in parameters]
        return states.view_as(states)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        parts = ctx.run_backward(grad).clone().split([shape.numel() for shape in ctx.shapes])
        return None, None, *(part.view(shape) for part, shape in zip(parts, ctx.shapes, strict=True))


def tree_layout(tokens: Sequence[int], spans: Sequence[Span], size: int) -> NDArray[np.int64]:
    """Each token's id, its position, and the end of the tokens that descend from it. Padding stands alone."""
    layout = np.zeros((3, size), np.int64)
    layout[0, : len(tokens)], layout[2] = tokens, np.arange(size) + 1
    for path, _ in spans:
        layout[1, path], layout[2, path] = np.arange(len(path)), path[-1:] + 1
    return layout


def _parameters(loras: Loras) -> list[Tensor]:
    return [parameter for lora in loras.values() if lora for parameter in lora.parameters]
