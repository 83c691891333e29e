"""Logits to tokens. Each reply draws from its own generator, so its neighbours do not matter."""

import math
from collections.abc import Sequence

import torch

from tunewright.compute import Generation
from tunewright.compute.policy import Event
from tunewright_backends.torch.masks import masked


def sample(replies: Sequence[Generation], logits: torch.Tensor) -> list[Event]:
    """Extend each reply by one token."""
    if not replies:
        return []
    requests = [reply.request for reply in replies]
    logits = masked(logits.float(), [reply.mask for reply in replies])
    if any(request.temperature not in (0, 1) for request in requests):
        logits = logits / logits.new_tensor([request.temperature or 1.0 for request in requests])[:, None]
    logprobs = logits.log_softmax(-1)
    tokens = logprobs.new_zeros(len(replies), dtype=torch.long)
    if greedy := [row for row, request in enumerate(requests) if not request.temperature]:
        tokens[greedy] = _rows(logprobs, greedy).max(-1).indices
    if drawn := [row for row, request in enumerate(requests) if request.temperature]:
        tokens[drawn] = _draw([replies[row] for row in drawn], _rows(logprobs, drawn).exp())
    chosen = logprobs.gather(1, tokens[:, None])[:, 0]
    events = []
    for reply, row, token, logprob in zip(replies, logprobs, tokens.tolist(), chosen.tolist(), strict=True):
        top: list[tuple[int, float]] = []
        if count := min(reply.request.top_logprobs, len(row)):
            values, indices = row.topk(count)
            top = list(zip(indices.tolist(), values.tolist(), strict=True))
        events.append(reply.extend(token, logprob, top))
    return events


def _rows(matrix: torch.Tensor, rows: list[int]) -> torch.Tensor:
    return matrix if len(rows) == len(matrix) else matrix[rows]


def _draw(replies: Sequence[Generation], probabilities: torch.Tensor) -> torch.Tensor:
    if any(reply.request.top_p < 1 for reply in replies):
        # A sum can round to 1 early, which must not cut a row that asked for no cut.
        limits = [reply.request.top_p if reply.request.top_p < 1 else math.inf for reply in replies]
        ordered, order = probabilities.sort(descending=True)
        ordered.masked_fill_(ordered.cumsum(-1) - ordered >= ordered.new_tensor(limits)[:, None], 0)
        probabilities.scatter_(1, order, ordered)
    cumulative = probabilities.cumsum(-1)
    draws = cumulative.new_tensor([reply.draw() for reply in replies])
    found = torch.searchsorted(cumulative, draws[:, None] * cumulative[:, -1:], right=True)
    return found[:, 0].clamp(max=cumulative.shape[1] - 1)
