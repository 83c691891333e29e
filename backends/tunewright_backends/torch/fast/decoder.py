"""The network: transformers' weights, run over a flat list of tokens that form a tree."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from tunewright_backends.torch.fast.attention import Attention, Heads
from tunewright_backends.torch.fast.compiled import CompiledAttention, Kernels, StepKernels
from tunewright_backends.torch.fast.families import Family
from tunewright_backends.torch.fast.head import Head
from tunewright_backends.torch.fast.layer import Attend, Layer, Loras, Pass
from tunewright_backends.torch.fast.matrix import Packed
from tunewright_backends.torch.fast.steps import Norm
from tunewright_backends.torch.fast.tiles import Span


class Decoder:
    def __init__(self, network: Any, kernels: StepKernels | None) -> None:
        """Takes the network apart as it goes, so that no weight is held twice."""
        model, family = network.model, Family(network)
        self.device: torch.device = network.device
        self.kernels = kernels

        def take(index: int) -> Layer:
            module, model.layers[index] = model.layers[index], None
            return Layer(module, f"model.layers.{index}", family, self.kernels)

        if self.device.type == "cpu":
            # These are kept, and as views they would hold the whole weights file in memory.
            for weight in {model.embed_tokens.weight, network.lm_head.weight}:
                weight.data = weight.data.clone()
        with self._packers() as pool:
            head = pool.submit(Head, network.lm_head.weight.detach())
            self.layers = list(pool.map(take, range(len(model.layers))))
        self.projections = [projection for layer in self.layers for projection in layer.projections]
        self._uses_onednn = any(isinstance(part.matrix, Packed) for part in self.projections)
        self.embedding = model.embed_tokens
        self.embedding_scale = family.embedding_scale
        self.rotary = model.rotary_emb
        self.norm = Norm(family.norm_weight(model.norm) * family.logits_scale, family.epsilon)
        self.head = head.result()

    def prepare_backward(self) -> None:
        """Transpose the frozen weights ahead of the backward pass.

        Made in mid-pass, the transposed weights would lie among activations and fragment the heap.
        """
        self.head.pack()
        with self._packers() as pool:
            list(pool.map(lambda part: part.matrix.transposed, [self.head, *self.projections]))

    def _packers(self) -> ThreadPoolExecutor:
        """Packing a matrix uses one core."""
        return ThreadPoolExecutor(torch.get_num_threads() if self.device.type == "cpu" else 1)

    def __call__(
        self,
        tokens: Sequence[int],
        spans: Sequence[Span],
        wanted: Sequence[int],
        loras: Loras,
        caches: Sequence[Tensor] | None = None,
        checkpointing: bool = False,
    ) -> Tensor:
        """The final states of the `wanted` tokens. Without caches, a token's slot is its index."""
        positions = self._padded(np.concatenate([np.arange(start, len(path)) for path, start in spans]))
        slots = self.indices(np.concatenate([path[start:] for path, start in spans]))
        attention, keep = partial(self._attention, spans), self._padded(wanted)
        states = self.run(
            self._padded(tokens), positions, slots, attention, loras, caches, keep, checkpointing
        )
        return states[: len(wanted)]

    def run(
        self,
        tokens: Tensor,
        positions: Tensor,
        slots: Tensor,
        attention: Callable[[Heads, Tensor, Tensor], Attend],
        loras: Loras,
        caches: Sequence[Tensor] | None = None,
        keep: Tensor | None = None,
        checkpointing: bool = False,
    ) -> Tensor:
        """The final states of the tokens in `keep`, or of all. `attention` is made for each kind of layer."""
        x = self.embedding(tokens).float() * self.embedding_scale
        attentions = {}
        for heads in dict.fromkeys(layer.heads for layer in self.layers):
            cos, sin = self.rotary(x, positions[None], *([heads.rope] if heads.rope else []))
            attentions[heads] = attention(heads, cos[0], sin[0])
        run = Pass(loras, attentions, slots)
        for index, layer in enumerate(self.layers):
            arguments = (
                x,
                run,
                caches[index] if caches else None,
                keep if layer is self.layers[-1] else None,
            )
            x = checkpoint(layer, *arguments, use_reentrant=False) if checkpointing else layer(*arguments)
        return self.norm(x)

    def _attention(self, spans: Sequence[Span], heads: Heads, cos: Tensor, sin: Tensor) -> Attend:
        if isinstance(self.kernels, Kernels) and heads.size % CompiledAttention.LANES == 0:
            return CompiledAttention(spans, heads, cos, sin, self.kernels)
        return Attention(spans, heads, cos, sin)

    def _padded(self, values: Any) -> Tensor:
        """The values, with zeros up to one of 16 lengths for each doubling.

        oneDNN compiles anew for each number of rows, which would take a fifth of a training step.
        """
        if not self._uses_onednn:
            return self.indices(values)
        step = 1 << max(len(values).bit_length() - 5, 0)
        return self.indices(np.pad(values, (0, -len(values) % step)))

    def indices(self, values: Any) -> Tensor:
        return torch.from_numpy(np.asarray(values, np.int64)).to(self.device)
