"""Rows and replies, laid out as trees for the decoder."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tunewright import Row
from tunewright.adapters.adapter import Adapter
from tunewright.compute import Generation, target_masks
from tunewright_backends.torch.fast import heap
from tunewright_backends.torch.fast.cache import PrefixCache
from tunewright_backends.torch.fast.decoder import Decoder
from tunewright_backends.torch.fast.guesses import Guesses
from tunewright_backends.torch.fast.layer import Loras
from tunewright_backends.torch.fast.tiles import Slots, Span, common_length
from tunewright_backends.torch.hardware import free_memory
from tunewright_backends.torch.options import TorchOptions

CPU_STEP_TOKENS, ACCELERATOR_STEP_TOKENS = 1024, 8192  # prompt tokens read in one sampling step
MOST_GUESSES = 16  # for one reply in one step
FIRST_CACHE_BYTES, CPU_CACHE_BYTES = 1 << 26, 1 << 29  # a CPU's cache grows from one to the other
NO_SLOTS: Slots = np.empty(0, np.int64)


class FastEngine:
    shares_prefix = True

    def __init__(self, network: Any, options: TorchOptions) -> None:
        self.decoder = decoder = Decoder(network, options.kernels)
        self.device = decoder.device
        self.max_batch = options.max_batch
        self.checkpointing = False
        self.shapes = {path: shape for part in decoder.projections for path, shape in part.shapes.items()}
        on_cpu, heads = self.device.type == "cpu", decoder.layers[0].heads
        self._step_tokens = CPU_STEP_TOKENS if on_cpu else ACCELERATOR_STEP_TOKENS
        if on_cpu:
            heap.release_freed_memory()
            heap.reuse_freed_memory()
        slot = torch.empty(2, heads.keys, heads.size, dtype=heads.dtype, device=self.device)
        spare = free_memory(self.device) // 8
        least, most = (FIRST_CACHE_BYTES, min(spare, CPU_CACHE_BYTES)) if on_cpu else (spare, spare)
        if options.cache_mb:
            least = most = options.cache_mb << 20
        self.cache = PrefixCache(len(decoder.layers), slot, least, most)
        self._paths: dict[Generation, Slots] = {}
        self._adapters: dict[str, tuple[dict[str, Tensor], float]] = {}
        self._fused: dict[str | None, Loras] = {None: {}}
        self._guesses = Guesses()
        self._turn = 0

    def put_adapter(self, name: str, adapter: Adapter, trainable: bool) -> dict[str, Tensor]:
        tensors = {
            key: torch.tensor(values, dtype=torch.float32, device=self.device, requires_grad=trainable)
            for key, values in adapter.weights.items()
        }
        self._adapters[name] = tensors, adapter.scale
        self.adapter_changed(name)
        if trainable:
            self.decoder.prepare_backward()
        else:  # it never changes, so its fused form is all that is kept
            self._fused[name] = {
                part: lora and replace(lora, parameters=[]) for part, lora in self._loras(name).items()
            }
            tensors.clear()
        heap.release_freed_memory()
        return tensors

    def adapter_changed(self, name: str) -> None:
        self._fused.pop(name, None)
        self._forget()

    def activation_bytes(self, rows: Sequence[Row]) -> int:
        tokens = len(pack(rows)[0])
        return 4 * tokens * sum(inputs + outputs for inputs, outputs in self.shapes.values()) * 2 // 3

    def target_logprobs(self, rows: Sequence[Row], adapter: str | None, temperature: float) -> Tensor:
        training = torch.is_grad_enabled()
        if training:
            self._forget()  # the update will outdate it, and the pass needs the memory
        tokens, spans, paths = pack(rows)
        before = [path[np.asarray(row.targets, np.int64) - 1] for row, path in zip(rows, paths, strict=True)]
        wanted, states = np.unique(np.concatenate(before), return_inverse=True)
        decoder, loras = self.decoder, self._loras(adapter)
        hidden = decoder(tokens, spans, wanted.tolist(), loras, checkpointing=training and self.checkpointing)
        targets = decoder.indices([row.tokens[position] for row in rows for position in row.targets])
        return decoder.head.logprobs(
            hidden, decoder.indices(states), targets, temperature, target_masks(rows)
        )

    def next_logits(self, replies: Sequence[Generation]) -> tuple[list[Generation], Tensor]:
        running = replies[: self.max_batch]
        self._paths = {reply: self._paths.get(reply, NO_SLOTS) for reply in running}
        adapters = list(dict.fromkeys(reply.request.adapter for reply in running))
        self._turn += 1
        adapter = adapters[self._turn % len(adapters)]
        try:
            return self._advance([reply for reply in running if reply.request.adapter == adapter], adapter)
        except BaseException:
            self._forget()  # the tree has slots that were never filled
            raise

    def _advance(self, replies: Sequence[Generation], adapter: str | None) -> tuple[list[Generation], Tensor]:
        self.cache.begin_step(self._paths.values())
        ready = [reply for reply in replies if self._is_ready(reply)]
        if not ready:
            self._compute(replies, adapter)
            ready = [reply for reply in replies if self._is_ready(reply)]
        if not ready:
            return [], torch.empty(0)
        for reply in ready:
            self._guesses.learn(reply)
        slots, rows = np.unique([self._paths[reply][-1] for reply in ready], return_inverse=True)
        logits = self.decoder.head.logits(torch.stack([self.cache.states[slot] for slot in slots.tolist()]))
        return ready, logits.index_select(0, self.decoder.indices(rows))

    def _is_ready(self, reply: Generation) -> bool:
        return not self._unread(reply) and int(self._paths[reply][-1]) in self.cache.states

    def _unread(self, reply: Generation) -> list[int]:
        """Take the reply's path as far as the cache knows it, and return the tokens beyond."""
        path = self._paths[reply]
        self._paths[reply] = self.cache.find(reply.request.adapter, path, reply.tail(len(reply) - len(path)))
        return reply.tail(len(reply) - len(self._paths[reply]))

    @torch.inference_mode()
    def _compute(self, replies: Sequence[Generation], adapter: str | None) -> None:
        """One pass over the next unread tokens of each reply, as far as there is room."""
        work: list[tuple[Span, list[int]]] = []
        computed: set[int] = set()
        wanted: set[int] = set()
        room = self._step_tokens
        for reply in replies:
            unread = self._unread(reply)
            if len(unread) > 1 and room <= 0:
                continue
            new = unread[: max(room, 1)]
            whole = len(new) == len(unread)
            ahead = self._guesses.after(reply, min(MOST_GUESSES, room - len(new))) if new and whole else []
            new += ahead
            path = self.cache.add(adapter, self._paths[reply], new)
            self._paths[reply] = path[: len(reply)]
            if not new and path[-1] not in computed:
                new = reply.tail(1)  # its key and value are here, but not the state that gives the logits
            if new:
                work.append((Span(path, len(path) - len(new)), new))
                computed.update(path[-len(new) :].tolist())
            wanted.update(path[len(reply) - 1 :].tolist())
            room -= len(new)
        work.sort(key=lambda item: item[0].path.tobytes())  # so that neighbours share the most
        spans = [span for span, _ in work]
        slots = np.concatenate([path[start:] for path, start in spans]).tolist()
        kept = [index for index, slot in enumerate(slots) if slot in wanted] or [0]
        tokens = [token for _, new in work for token in new]
        states = self.decoder(tokens, spans, kept, self._loras(adapter), self.cache.tensors)
        self.cache.states |= {slots[index]: state for index, state in zip(kept, states, strict=True)}

    def _loras(self, adapter: str | None) -> Loras:
        if adapter is not None and adapter not in self._fused:
            self._fused[adapter] = {
                part: part.fuse(*self._adapters[adapter]) for part in self.decoder.projections
            }
        return self._fused[adapter]

    def _forget(self) -> None:
        self.cache.clear()
        self._paths.clear()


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
