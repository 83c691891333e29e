"""Sampling in steps of fixed shape. Each reply has a row in a table of cache slots.

A step is launched before the last one's tokens are handed on, so the GPU works while Python does.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tunewright.compute import Event, Generation
from tunewright_backends.torch.fast.cache import NO_SLOTS, PrefixCache
from tunewright_backends.torch.fast.decoder import Decoder
from tunewright_backends.torch.fast.fixed.graphs import Graphs, fixed_size, upload
from tunewright_backends.torch.fast.layer import Loras
from tunewright_backends.torch.sampling import Sampler, extend, prepare

STEP_TOKENS = 4096  # read in one step
FIRST_WIDTH = 1024  # of the table
PADDING_ROW = 0

Tokens = NDArray[np.int64]  # three rows: each token's id, its row of the table and its position


class FixedDecoding:
    def __init__(
        self,
        decoder: Decoder,
        cache: PrefixCache,
        loras: Mapping[str | None, Loras],
        attention: Any,
        rows: int,
    ) -> None:
        self.decoder, self.cache, self.loras, self.attention = decoder, cache, loras, attention
        self.graphs = Graphs(decoder.device, "Sampling")
        self._table = np.zeros((rows + 1, FIRST_WIDTH), np.int64)
        self._device_table = upload(torch.from_numpy(self._table), decoder.device)
        self._lengths = np.zeros(rows + 1, np.int64)  # of each row's slots
        self._shared = np.zeros(rows + 1, np.int64)  # those of them that are in the cache's prefix tree
        self._captured_slots = 0  # the size of the cache that the graphs read
        self._turn = 0
        self._failure: RuntimeError | None = None
        self.forget()

    def forget(self) -> None:
        """Start all replies anew from their tokens. The cache keeps its memory, so the graphs still hold."""
        self.cache.clear(keeps_memory=True)
        self._rows: dict[Generation, int] = {}
        self._free_rows = list(range(len(self._table) - 1, PADDING_ROW, -1))
        self._lengths[:] = 0
        self._launched: tuple[list[Generation], Tensor] | None = None

    def release_memory(self) -> None:
        self.graphs.clear()
        self.cache.clear()
        self.forget()

    def step(self, replies: Sequence[Generation]) -> list[Event]:
        if failure := self._failure:
            self._failure = None
            raise failure
        events = []
        if self._launched:
            (launched, sampled), wanted = self._launched, set(replies)
            events = extend([reply if reply in wanted else None for reply in launched], sampled)
        finished = {event.request for event in events if event.finish}
        running = [reply for reply in replies if reply.id not in finished][: len(self._table) - 1]
        staying = set(running)
        for reply in [reply for reply in self._rows if reply not in staying]:
            self._retire(reply)
        self._launched = None
        if adapters := list(dict.fromkeys([reply.request.adapter for reply in running])):
            self._turn += 1
            adapter = adapters[self._turn % len(adapters)]
            try:
                self._launch([reply for reply in running if reply.request.adapter == adapter], adapter)
            except RuntimeError as error:
                if not events:
                    raise
                self._failure = error.with_traceback(
                    None
                )  # it waits, as the replies have their tokens already
                self.release_memory()
        return events

    def _launch(self, replies: Sequence[Generation], adapter: str | None) -> None:
        self.cache.begin_step(lambda: (self._table[row, : self._shared[row]] for row in self._rows.values()))
        if not self._lengths[PADDING_ROW]:
            self._table[PADDING_ROW, :1], self._lengths[PADDING_ROW] = self.cache.take(1), 1
        joining = [reply for reply in replies if reply not in self._rows]
        prompts = self._read_prompts(joining, adapter, max(STEP_TOKENS - len(replies), 1))
        ready = [reply for reply in replies if reply in self._rows]
        tokens = np.concatenate([*prompts, self._last_tokens(ready)], 1)
        count = tokens.shape[1]
        layout = np.zeros((4, fixed_size(count)), np.int64)
        layout[:3, :count] = tokens
        layout[3] = self._table[layout[1], layout[2]]
        if self._captured_slots != self.cache.slots:
            self.graphs.clear()
            self._captured_slots = self.cache.slots
        network = partial(self._network, self.loras[adapter])
        states = self.graphs((adapter, layout.shape), network, torch.from_numpy(layout))
        if ready:
            self._launched = ready, self._sample(ready, states[count - len(ready) : count])

    def _read_prompts(self, replies: Sequence[Generation], adapter: str | None, room: int) -> list[Tokens]:
        """Give rows to new replies, and return what must be computed before their last tokens."""
        parts, rows, longest = [], [], 0
        for reply in replies:
            if room <= 0:
                break
            before = reply.tail(len(reply))[:-1]
            known = self.cache.find(adapter, NO_SLOTS, before)
            new = before[len(known) :][:room]
            path, row = self.cache.add(adapter, known, new), self._free_rows[-1]
            self._widen(len(path))
            self._table[row, : len(path)] = path
            parts.append(np.array([new, [row] * len(new), range(len(known), len(path))], np.int64))
            rows.append(row)
            room, longest = room - len(new), max(longest, len(path))
            if len(path) == len(before):  # or else the room is used up, and the next step goes on
                self._rows[reply] = self._free_rows.pop()
                self._lengths[row] = self._shared[row] = len(path)
        if rows:
            chosen, paths = (torch.from_numpy(part) for part in (np.array(rows), self._table[rows, :longest]))
            self._device_table[upload(chosen, self.decoder.device), :longest] = upload(
                paths, self.decoder.device
            )
        return parts

    def _last_tokens(self, replies: Sequence[Generation]) -> Tokens:
        """Each reply's last token, which gets a slot of the reply's own."""
        rows = np.array([self._rows[reply] for reply in replies], np.int64)
        positions = self._lengths[rows]
        self._widen(int(positions.max(initial=0)) + 1)
        self._table[rows, positions] = self.cache.take(len(rows))
        self._lengths[rows] += 1
        last = np.array([(reply.tokens or reply.request.prompt)[-1] for reply in replies], np.int64)
        return np.stack([last, rows, positions])

    def _network(self, loras: Loras, layout: Tensor) -> Tensor:
        tokens, rows, positions, slots = layout
        self._device_table[rows, positions] = slots
        attention = partial(self.attention, self._device_table, rows, positions)
        return self.decoder.run(tokens, positions, slots, attention, loras, self.cache.tensors)

    def _sample(self, replies: Sequence[Generation], states: Tensor) -> Tensor:
        """The masks are made here, while the device runs the network."""
        size = fixed_size(len(replies))
        sampler, arguments = prepare(replies, len(self.decoder.head.weight), size)
        states = torch.nn.functional.pad(states, (0, 0, 0, size - len(states)))
        return self.graphs(
            (sampler, size, len(arguments)), partial(self._choose, sampler), states, *arguments
        )

    def _choose(self, sampler: Sampler, states: Tensor, *arguments: Tensor) -> Tensor:
        return sampler(self.decoder.head.logits(states), *arguments)

    def _retire(self, reply: Generation) -> None:
        """Free the reply's row, and keep its tokens in the cache for the next turn."""
        row = self._rows.pop(reply)
        shared, path = self._shared[row], self._table[row, : self._lengths[row]]
        self.cache.adopt(reply.request.adapter, path[:shared], reply.tail(len(reply) - shared), path[shared:])
        self._free_rows.append(row)

    def _widen(self, length: int) -> None:
        while length > self._table.shape[1]:
            self.graphs.clear()
            self._table = np.pad(self._table, ((0, 0), (0, self._table.shape[1])))
            self._device_table = upload(torch.from_numpy(self._table), self.decoder.device)
