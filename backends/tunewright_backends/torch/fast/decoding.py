"""Sampling where arithmetic takes the time, as on a CPU: a token that replies share is computed once.

It decodes speculatively. Tokens that a reply will probably go on with, judging by earlier replies, are
computed in the same pass as its last token. Sampling still decides every token, so a right draft saves a
pass and a wrong one changes nothing. A trained format is mostly drafted.
"""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from tunewright.compute import Event, Generation
from tunewright_backends.torch.fast.cache import NO_SLOTS, PrefixCache
from tunewright_backends.torch.fast.decoder import Decoder
from tunewright_backends.torch.fast.layer import Loras
from tunewright_backends.torch.fast.tiles import Slots, Span
from tunewright_backends.torch.sampling import sample

CPU_STEP_TOKENS, ACCELERATOR_STEP_TOKENS = 1024, 8192  # prompt tokens read in one step
MOST_DRAFTED = 16  # tokens, for one reply in one step
CONTEXT = 4  # the tokens from which the next is drafted
LEAST_CHANCE = 0.6  # that a draft is right up to its end; below this it costs more than it saves
MOST_CONTEXTS = 20_000


class TreeDecoding:
    def __init__(
        self, decoder: Decoder, cache: PrefixCache, loras: Mapping[str | None, Loras], max_batch: int
    ) -> None:
        self.decoder, self.cache, self.loras, self.max_batch = decoder, cache, loras, max_batch
        self._step_tokens = CPU_STEP_TOKENS if decoder.device.type == "cpu" else ACCELERATOR_STEP_TOKENS
        self._paths: dict[Generation, Slots] = {}
        self._drafter = Drafter()
        self._turn = 0

    def forget(self) -> None:
        self.cache.clear()
        self._paths.clear()

    release_memory = forget

    def step(self, replies: Sequence[Generation]) -> list[Event]:
        running = replies[: self.max_batch]
        self._paths = {reply: self._paths.get(reply, NO_SLOTS) for reply in running}
        adapters = list(dict.fromkeys(reply.request.adapter for reply in running))
        self._turn += 1
        adapter = adapters[self._turn % len(adapters)]
        ready, logits = self._advance(
            [reply for reply in running if reply.request.adapter == adapter], adapter
        )
        return sample(ready, logits) if ready else []

    def _advance(self, replies: Sequence[Generation], adapter: str | None) -> tuple[list[Generation], Tensor]:
        self.cache.begin_step(self._paths.values)
        ready = [reply for reply in replies if self._is_ready(reply)]
        if not ready:
            self._compute(replies, adapter)
            ready = [reply for reply in replies if self._is_ready(reply)]
        if not ready:
            return [], torch.empty(0)
        for reply in ready:
            self._drafter.learn(reply)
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
            ahead = self._drafter.draft(reply, min(MOST_DRAFTED, room - len(new))) if new and whole else []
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
        states = self.decoder(tokens, spans, kept, self.loras[adapter], self.cache.tensors)
        self.cache.states |= {slots[index]: state for index, state in zip(kept, states, strict=True)}


class Drafter:
    def __init__(self) -> None:
        self._next: dict[tuple[str | None, tuple[int, ...]], Counter[int]] = {}

    def learn(self, reply: Generation) -> None:
        """Note the reply's last token."""
        if len(self._next) > MOST_CONTEXTS:
            self._next.clear()
        if reply.tokens:
            *context, token = reply.tail(CONTEXT + 1)
            self._next.setdefault((reply.request.adapter, tuple(context)), Counter())[token] += 1

    def draft(self, reply: Generation, most: int) -> list[int]:
        most = min(most, reply.request.max_tokens - len(reply.tokens) - 1)
        tokens, chance = reply.tail(CONTEXT), 1.0
        known = len(tokens)
        while len(tokens) < known + most:
            counts = self._next.get((reply.request.adapter, tuple(tokens[-CONTEXT:])))
            if counts is None:
                break
            [(token, count)] = counts.most_common(1)
            chance *= count / (counts.total() + 1)
            if chance < LEAST_CHANCE:
                break
            tokens.append(token)
        return tokens[known:]
