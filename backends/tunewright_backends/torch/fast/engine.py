"""Rows and replies, laid out as trees for the decoder."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tunewright import Row
from tunewright.adapters.adapter import Adapter
from tunewright.compute import Event, Generation, target_masks
from tunewright_backends.torch.fast import heap
from tunewright_backends.torch.fast.cache import NO_SLOTS, PrefixCache
from tunewright_backends.torch.fast.compiled import kernels_for
from tunewright_backends.torch.fast.decoder import Decoder
from tunewright_backends.torch.fast.decoding import TreeDecoding
from tunewright_backends.torch.fast.fixed import attention as plain_attention
from tunewright_backends.torch.fast.fixed.check import triton_kernels
from tunewright_backends.torch.fast.fixed.decoding import FixedDecoding
from tunewright_backends.torch.fast.fixed.graphs import Graphs
from tunewright_backends.torch.fast.fixed.training import FixedPasses
from tunewright_backends.torch.fast.layer import Loras
from tunewright_backends.torch.fast.tiles import Slots, Span, common_length
from tunewright_backends.torch.hardware import free_memory
from tunewright_backends.torch.options import TorchOptions

FIRST_CACHE_BYTES, CPU_CACHE_BYTES = 1 << 26, 1 << 29  # a CPU's cache grows from one to the other


class FastEngine:
    shares_prefix = True

    def __init__(self, network: Any, options: TorchOptions) -> None:
        self.device: torch.device = network.device
        fixed = self.device.type == "cuda" if options.fixed_shape is None else options.fixed_shape
        triton = triton_kernels(network, options.kernels) if fixed else None
        kernels = triton if fixed else kernels_for(network, options.kernels)
        self.decoder = decoder = Decoder(network, kernels)
        self.checkpointing = False
        self.shapes = {path: shape for part in decoder.projections for path, shape in part.shapes.items()}
        self._token_bytes = 4 * sum(inputs + outputs for inputs, outputs in self.shapes.values()) * 2 // 3
        if self.device.type == "cpu":
            heap.release_freed_memory()
            heap.reuse_freed_memory()
        self.cache = self._new_cache(options.cache_mb)
        self._loras: dict[str | None, Loras] = {None: {}}
        self._refreshes = Graphs(self.device, "Copying the adapter")
        self.decoding: FixedDecoding | TreeDecoding
        self.passes: FixedPasses | None = None
        if triton or options.fixed_shape:
            forms, room = triton.attention if triton else plain_attention, free_memory(self.device) // 6
            self.decoding = FixedDecoding(
                decoder, self.cache, self._loras, forms.TableAttention, options.max_batch
            )
            self.passes = FixedPasses(decoder, forms.TreeAttention, room // self._token_bytes)
        else:
            self.decoding = TreeDecoding(decoder, self.cache, self._loras, options.max_batch)

    def describe(self) -> str:
        kernels = "with its kernels" if self.decoder.kernels else "without its kernels"
        if not self.passes or isinstance(self.decoding, TreeDecoding):
            return f"the fast path, {kernels}"
        failure = self.decoding.graphs.failure or self.passes.graphs.failure
        graphs = f"but not as CUDA graphs: {failure}" if failure else "replayed as CUDA graphs"
        return f"the fast path, {kernels}, in steps of fixed shape, {graphs}"

    def put_adapter(self, name: str, adapter: Adapter, trainable: bool) -> dict[str, Tensor]:
        tensors = {
            key: torch.tensor(values, dtype=torch.float32, device=self.device, requires_grad=trainable)
            for key, values in adapter.weights.items()
        }
        self.release_memory()  # the graphs have the addresses of the adapter that had this name
        self._loras[name] = loras = {
            part: part.fuse(tensors, adapter.scale) for part in self.decoder.projections
        }
        if trainable:
            self.decoder.prepare_backward()
        else:  # it never changes, so its fused form is all that is kept
            loras |= {part: replace(lora, parameters=[]) for part, lora in loras.items() if lora}
            tensors.clear()
        heap.release_freed_memory()
        return tensors

    def adapter_changed(self, name: str) -> None:
        loras = [lora for lora in self._loras[name].values() if lora]

        def refresh() -> Tensor:
            for lora in loras:
                lora.refresh()
            return loras[-1].up.clone()  # for the check of the graph

        self._refreshes(name, refresh)
        self.decoding.forget()

    def release_memory(self) -> None:
        self.decoding.release_memory()
        self._refreshes.clear()
        if self.passes:
            self.passes.graphs.clear()

    def activation_bytes(self, rows: Sequence[Row]) -> int:
        return len(pack(rows)[0]) * self._token_bytes

    def target_logprobs(self, rows: Sequence[Row], adapter: str | None, temperature: float) -> Tensor:
        recompute = torch.is_grad_enabled() and self.checkpointing
        if recompute:
            self.release_memory()
        elif torch.is_grad_enabled():
            self.decoding.forget()  # the update will outdate the cache, and a CPU needs its memory
        tokens, spans, paths = pack(rows)
        before = [path[np.asarray(row.targets, np.int64) - 1] for row, path in zip(rows, paths, strict=True)]
        wanted, states = np.unique(np.concatenate(before), return_inverse=True)
        decoder, loras = self.decoder, self._loras[adapter]
        # Copied first, since a copy to a GPU waits for the work that it has.
        targets = decoder.indices([row.tokens[position] for row in rows for position in row.targets])
        kept, shared = decoder.indices(wanted), decoder.indices(states)
        if self.passes:
            hidden = self.passes(tokens, spans, adapter, loras, recompute).index_select(0, kept)
        else:
            hidden = decoder(tokens, spans, wanted.tolist(), loras, checkpointing=recompute)
        return decoder.head.logprobs(hidden, shared, targets, temperature, target_masks(rows))

    def step(self, replies: Sequence[Generation]) -> list[Event]:
        try:
            return self.decoding.step(replies)
        except BaseException:
            self.release_memory()  # the tree has slots that were never filled
            raise

    def _new_cache(self, megabytes: int | None) -> PrefixCache:
        heads, least = self.decoder.layers[0].heads, free_memory(self.device) // 8
        slot, most = torch.empty(2, heads.keys, heads.size, dtype=heads.dtype, device=self.device), least
        if megabytes:
            least = most = megabytes << 20
        elif self.device.type == "cpu":
            least, most = FIRST_CACHE_BYTES, min(most, CPU_CACHE_BYTES)
        return PrefixCache(len(self.decoder.layers), slot, least, most)


def pack(rows: Sequence[Row]) -> tuple[list[int], list[Span], list[Slots]]:
    """The distinct tokens that precede a target, their spans, and each row's path through them."""
    inputs = [list(row.tokens[: max(row.targets, default=0)]) for row in rows]
    tokens: list[int] = []
    spans, paths = [], [NO_SLOTS] * len(rows)
    previous, path = NO_SLOTS, NO_SLOTS
    for index in sorted(range(len(rows)), key=inputs.__getitem__):
        current = np.array(inputs[index], np.int64)
        shared = common_length(previous, current)
        path = np.concatenate([path[:shared], len(tokens) + np.arange(len(current) - shared)])
        tokens += inputs[index][shared:]
        spans.append(Span(path, shared))
        previous, paths[index] = current, path
    return tokens, spans, paths
