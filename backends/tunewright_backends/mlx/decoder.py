"""The replies of one adapter, decoded together on mlx-lm's batch caches. They join and leave at any step."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import LRUPromptCache, make_prompt_cache

from tunewright.compute import Generation
from tunewright.compute.policy import Event
from tunewright_backends.mlx.network import Lora, Network
from tunewright_backends.mlx.sampling import sample

PREFILL_TOKENS = 2048  # the most prompt tokens that are read at once
Caches = list[Any]  # one for each layer


@dataclass
class Batch:
    replies: list[Generation]
    caches: Caches  # hold all of each reply's sequence but its last token


class Decoder:
    """Decodes a batch of replies. Its key-value cache is valid until the adapter's weights change."""

    def __init__(self, network: Network, lora: Lora, prompts: LRUPromptCache | None, key: int) -> None:
        self.network = network
        self.lora = lora
        self.prompts = prompts  # what was read before, under `key`: prompts, and turns that may go on
        self.key = key
        self._batches: list[Batch] = []
        self._batchable = all(hasattr(cache, "merge") for cache in make_prompt_cache(network.model))

    def step(self, replies: Sequence[Generation]) -> list[Event]:
        """Sample a token for each of `replies`. Those of the last step that are not among them leave."""
        # A step that fails leaves the caches half written, so they are dropped unless it succeeds.
        batches, self._batches = self._batches, []
        for batch in batches:
            self._retire(batch, set(replies))
        batches = [batch for batch in batches if batch.replies]
        present = {reply for batch in batches for reply in batch.replies}
        if joining := [reply for reply in replies if reply not in present]:
            self._admit(batches, joining)
        events = []
        for batch in batches:
            last = mx.array([[(reply.tokens or reply.request.prompt)[-1]] for reply in batch.replies])
            logits = self.network.logits(last, self.lora, batch.caches)
            mx.async_eval(logits, [cache.state for cache in batch.caches])
            events += sample(batch.replies, logits)
        self._batches = batches
        return events

    def _admit(self, batches: list[Batch], replies: list[Generation]) -> None:
        read = [self._read(reply.tail(len(reply))[:-1]) for reply in replies]
        if not self._batchable:
            batches += [Batch([reply], caches) for reply, caches in zip(replies, read, strict=True)]
            return
        merged = [layer[0].merge(layer) for layer in map(list, zip(*read, strict=True))]
        if not batches:
            batches.append(Batch(replies, merged))
            return
        batches[0].replies += replies
        for cache, added in zip(batches[0].caches, merged, strict=True):
            cache.extend(added)

    def _read(self, tokens: list[int]) -> Caches:
        caches, rest = None, tokens
        if self.prompts is not None and tokens:
            caches, rest = self.prompts.fetch_nearest_cache(self.key, tokens)
        caches = caches or make_prompt_cache(self.network.model)
        for start in range(0, len(rest), PREFILL_TOKENS):
            # Only the caches are evaluated, so no logits are computed.
            self.network.logits(mx.array([rest[start : start + PREFILL_TOKENS]]), self.lora, caches)
            mx.eval([cache.state for cache in caches])
        if rest and self.prompts is not None and self._batchable:
            self.prompts.insert_cache(self.key, tokens, caches)
        return list(caches)

    def _retire(self, batch: Batch, staying: set[Generation]) -> None:
        rows = [row for row, reply in enumerate(batch.replies) if reply in staying]
        if len(rows) == len(batch.replies):
            return
        for row, reply in enumerate(batch.replies):
            if reply not in staying and self.prompts is not None and self._batchable:
                caches = [cache.extract(row) for cache in batch.caches]
                mx.eval([cache.state for cache in caches])
                self.prompts.insert_cache(self.key, reply.tail(len(reply))[:-1], caches)
        batch.replies = [batch.replies[row] for row in rows]
        for cache in batch.caches if rows else ():
            cache.filter(rows)
