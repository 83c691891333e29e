"""The log-probabilities of rows' targets, as a graph that can be differentiated."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np

from tunewright import Array
from tunewright.compute import MOST_LOGITS, Mask
from tunewright_backends.mlx.network import Lora, Network
from tunewright_backends.mlx.prefix import Layout, PrefixCache
from tunewright_backends.mlx.sampling import masked
from tunewright_backends.mlx.segments import Segment

# Models whose tokens meet only in attention, through the cache's offsets and masks. Each one is tested.
SHARING_TYPES = ("llama", "mistral", "qwen2", "qwen3", "gemma3_text", "granite", "phi3")


def can_share(config: Mapping[str, Any]) -> bool:
    scaling = config.get("rope_scaling") or {}
    # Dynamic scaling makes a prefix's keys depend on the length of what follows it.
    dynamic = "dynamic" in (scaling.get("type"), scaling.get("rope_type"))
    return config["model_type"] in SHARING_TYPES and not dynamic


def target_logprobs(
    network: Network,
    passes: Sequence[Sequence[Segment]],
    lora: Lora,
    temperature: float,
    masks: Sequence[Mask | None] | None = None,
) -> Array:
    """The log-probabilities of all targets, row after row."""
    parents = {segment.parent for batch in passes for segment in batch} - {None}
    kept: dict[Segment, list[list[Array]]] = {}  # each layer's keys and values, from the root to its end
    parts = []
    places: list[Any] = []
    for batch in passes:
        width = max(len(segment.tokens) for segment in batch)
        # Padding on the right needs no mask: no real token can see it.
        tokens = mx.array([[*segment.tokens, *[0] * (width - len(segment.tokens))] for segment in batch])
        targets = [(row * width + at, *rest) for row, s in enumerate(batch) for at, *rest in s.targets]
        picks, wanted, own_places = zip(*targets, strict=True) if targets else ((0,), (), ())
        caches = _caches(batch, kept, len(network.model.layers)) if parents else []
        hidden, head = network.hidden(tokens, lora, caches or None, mx.array(picks))
        if targets:
            own_masks = [masks[place] for place in own_places] if masks else None
            vocabulary = network.config.get("text_config", network.config).get("vocab_size", 1)
            score = partial(_logprobs, head, mx.array(wanted), temperature, own_masks)
            parts.append(_in_chunks(score, hidden, max(1, MOST_LOGITS // vocabulary)))
            places += own_places
        for row, segment in enumerate(batch):
            if segment in parents:
                kept[segment] = [_history(cache, row, segment) for cache in caches]
    return mx.concatenate(parts)[mx.array(np.argsort(places))] if parts else mx.zeros(0)


def _logprobs(
    head: Callable[[Array], Array],
    wanted: Array,
    temperature: float,
    masks: Sequence[Mask | None] | None,
    part: slice,
    hidden: Array,
) -> Array:
    logits = head(hidden) / temperature if temperature != 1 else head(hidden)
    logits = masked(logits, masks[part]) if masks else logits
    return mx.take_along_axis(logits, wanted[part, None], axis=1)[:, 0] - mx.logsumexp(logits, axis=1)


def _in_chunks(score: Callable[[slice, Array], Array], hidden: Array, size: int) -> Array:
    """Score `size` states at a time. Each chunk waits for the last, or MLX would hold them all at once."""
    parts = [slice(start, start + size) for start in range(0, len(hidden), size)]
    if len(parts) == 1:
        return score(parts[0], hidden)

    def in_turn(compute: Callable[[slice, Array], Array], states: Array, first: Array) -> Array:
        results = [first]
        for part in parts:
            results.append(compute(part, mx.depends(states[part], results[-1])))
        return mx.concatenate(results[1:])

    def backward(states: Array, cotangent: Array, _: Array) -> Array:
        def slope(part: slice, chunk: Array) -> Array:
            return mx.vjp(partial(score, part), [chunk], [mx.depends(cotangent[part], chunk)])[1][0]

        return in_turn(slope, states, cotangent)

    forward = mx.custom_function(lambda states: in_turn(score, states, states))
    forward.vjp(backward)
    return forward(hidden)


def _history(cache: PrefixCache, row: int, segment: Segment) -> list[Array]:
    own = [values[row : row + 1, :, : len(segment.tokens)] for values in cache.present]
    if not cache.past:
        return own
    before = [values[row : row + 1, :, : segment.start] for values in cache.past]
    return [mx.concatenate(pair, axis=2) for pair in zip(before, own, strict=True)]


def _caches(batch: Sequence[Segment], kept: Mapping[Segment, Any], layers: int) -> list[PrefixCache]:
    layout = Layout([segment.start for segment in batch])
    if batch[0].parent is None:
        return [PrefixCache(layout) for _ in range(layers)]
    parents = list(dict.fromkeys(segment.parent for segment in batch if segment.parent))
    owners = mx.array([parents.index(segment.parent) for segment in batch if segment.parent])

    def past(layer: int, part: int) -> Array:
        prefixes = [kept[parent][layer][part] for parent in parents]
        if len(prefixes) == 1:
            return mx.broadcast_to(prefixes[0], (len(batch), *prefixes[0].shape[1:]))
        padded = [mx.pad(p, [(0, 0), (0, 0), (0, layout.width - p.shape[2]), (0, 0)]) for p in prefixes]
        return mx.concatenate(padded)[owners]

    return [PrefixCache(layout, [past(layer, 0), past(layer, 1)]) for layer in range(layers)]
