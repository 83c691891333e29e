"""Logits to tokens. Each reply draws from its own generator, so its neighbours do not matter."""

import math
from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from tunewright import Array
from tunewright.compute import Generation, Mask, forbidden_tokens
from tunewright.compute.policy import Event


def sample(replies: Sequence[Generation], logits: Array) -> list[Event]:
    """Extend each reply by one token."""
    logits = masked(logits, [reply.mask for reply in replies])
    temperatures = [reply.request.temperature for reply in replies]
    if set(temperatures) - {0, 1}:
        logits = logits / _column([temperature or 1 for temperature in temperatures])
    logprobs = logits - mx.logsumexp(logits, axis=1, keepdims=True)
    tokens = logprobs.argmax(axis=1, keepdims=True)
    if any(temperatures):
        drawn = _draw(replies, mx.exp(logprobs))
        tokens = drawn if all(temperatures) else mx.where(_column(temperatures) > 0, drawn, tokens)
    chosen = mx.take_along_axis(logprobs, tokens, axis=1)
    mx.eval(tokens, chosen)
    events = []
    for row, (reply, [token], [logprob]) in enumerate(
        zip(replies, tokens.tolist(), chosen.tolist(), strict=True)
    ):
        top = _top(np.array(logprobs[row]), count) if (count := reply.request.top_logprobs) else []
        events.append(reply.extend(token, logprob, top))
    return events


def masked(logits: Array, masks: Sequence[Mask | None]) -> Array:
    """The logits, with minus infinity for the tokens that each row's mask does not allow."""
    if not any(masks):
        return logits
    return mx.where(mx.array(forbidden_tokens(masks, logits.shape[-1])), -mx.inf, logits)


def _draw(replies: Sequence[Generation], probabilities: Array) -> Array:
    if any(reply.request.top_p < 1 for reply in replies):
        order = mx.argsort(-probabilities, axis=1)
        above = mx.take_along_axis(probabilities, order, axis=1).cumsum(axis=1, inclusive=False)
        above = mx.put_along_axis(above, order, above, axis=1)
        limits = [reply.request.top_p if reply.request.top_p < 1 else math.inf for reply in replies]
        probabilities = mx.where(above < _column(limits), probabilities, 0)
    cumulative = probabilities.cumsum(axis=1)
    draws = _column([reply.draw() for reply in replies])
    return ((cumulative > draws * cumulative[:, -1:]) & (probabilities > 0)).argmax(axis=1, keepdims=True)


def _top(logprobs: Array, count: int) -> list[tuple[int, float]]:
    best = np.argpartition(-logprobs, min(count, len(logprobs)) - 1)[:count]
    return sorted(((int(token), float(logprobs[token])) for token in best), key=lambda pair: -pair[1])


def _column(values: Sequence[float]) -> Array:
    return mx.array(values, mx.float32)[:, None]
