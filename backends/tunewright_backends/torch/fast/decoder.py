"""The network: transformers' weights, run over a flat list of tokens that form a tree."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from tunewright_backends.torch.fast.attention import Attention, Heads
from tunewright_backends.torch.fast.compiled import CompiledAttention, kernels_for
from tunewright_backends.torch.fast.families import Family
from tunewright_backends.torch.fast.head import Head
from tunewright_backends.torch.fast.layer import Layer, Loras, Pass
from tunewright_backends.torch.fast.steps import Norm
from tunewright_backends.torch.fast.tiles import Span


class Decoder:
    def __init__(self, network: Any, wants_kernels: bool | None) -> None:
        """Takes the network apart as it goes, so that no weight is held twice."""
        model, family = network.model, Family(network)
        self.device: torch.device = network.device
        self.kernels = kernels_for(network, wants_kernels)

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
        x = self.embedding(self._padded(tokens)).float() * self.embedding_scale
        positions = self._padded(np.concatenate([np.arange(start, len(path)) for path, start in spans]))
        kinds = {layer.heads for layer in self.layers}
        attentions = {heads: self._attention(spans, heads, x, positions) for heads in kinds}
        slots = self.indices(np.concatenate([path[start:] for path, start in spans]))
        run = Pass(loras, attentions, slots)
        for index, layer in enumerate(self.layers):
            keep = self._padded(wanted) if layer is self.layers[-1] else None
            arguments = (x, run, caches[index] if caches else None, keep)
            x = checkpoint(layer, *arguments, use_reentrant=False) if checkpointing else layer(*arguments)
        return self.norm(x[: len(wanted)])

    def _attention(
        self, spans: Sequence[Span], heads: Heads, x: Tensor, positions: Tensor
    ) -> Attention | CompiledAttention:
        cos, sin = self.rotary(x, positions[None], *([heads.rope] if heads.rope else []))
        if self.kernels and heads.size % CompiledAttention.LANES == 0:
            return CompiledAttention(spans, heads, cos[0], sin[0], self.kernels)
        return Attention(spans, heads, cos[0], sin[0])

    def _padded(self, values: Any) -> Tensor:
        """The values, with zeros up to one of 16 lengths for each doubling.

        oneDNN compiles anew for each number of rows, which would take a fifth of a training step.
        """
        step = 1 << max(len(values).bit_length() - 5, 0)
        return self.indices(np.pad(values, (0, -len(values) % step)))

    def indices(self, values: Any) -> Tensor:
        return torch.from_numpy(np.asarray(values, np.int64)).to(self.device)
