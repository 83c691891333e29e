"""Logits to tokens. Each reply draws from its own generator, so its neighbours do not matter."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tunewright.compute import Event, Generation, Mask
from tunewright.compute.masks import packed_masks
from tunewright.compute.requests import LAST_DRAW

BLOCK = 128  # of tokens, whose probabilities are summed first
# A byte times the first is that byte eight times, of which the second keeps bit n in copy n.
EIGHT_TIMES, DIAGONAL = 0x0101010101010101, 0x8040201008040201 - 2**64


class Sampler(NamedTuple):
    """The work that the replies of one batch need. It reads nothing back from the device."""

    scales: bool
    is_greedy: bool
    draws: bool
    has_top_p: bool
    top_logprobs: int

    def __call__(self, logits: Tensor, settings: Tensor, masks: Tensor | None = None) -> Tensor:
        """For each row its token and that token's log-probability, then the same of the likeliest tokens."""
        temperature, top_p, draw = settings.split(1, 1)
        logits = logits.float() if masks is None else _allowed(logits.float(), masks)
        if self.scales:
            logits = logits / temperature.where(temperature > 0, 1)
        logprobs = logits.log_softmax(-1)
        tokens = logprobs.max(-1, keepdim=True).indices if self.is_greedy else None
        if self.draws:
            probabilities = _nucleus(logprobs.exp(), top_p) if self.has_top_p else logprobs.exp()
            drawn = _draw(probabilities, draw)
            tokens = drawn if tokens is None else drawn.where(temperature > 0, tokens)
        assert tokens is not None
        if self.top_logprobs:
            tokens = torch.cat([tokens, logprobs.topk(min(self.top_logprobs, logits.shape[1])).indices], 1)
        return torch.stack([tokens.float(), logprobs.gather(1, tokens)], 2)


def prepare(replies: Sequence[Generation], width: int, rows: int) -> tuple[Sampler, list[Tensor]]:
    """The sampler of these replies, and its arguments on the host, padded to `rows`."""
    requests = [reply.request for reply in replies]
    settings = np.zeros((rows, 3), np.float32)
    settings[: len(replies)].T[:] = temperature, top_p, _ = np.array(
        [
            [request.temperature for request in requests],
            [request.top_p for request in requests],
            [reply.draw() if reply.request.temperature else 0 for reply in replies],
        ]
    )
    most = max([request.top_logprobs for request in requests])
    sampler = Sampler(
        scales=bool(((temperature != 0) & (temperature != 1)).any()),
        is_greedy=not temperature.all(),
        draws=bool(temperature.any()),
        has_top_p=bool((top_p < 1).any()),
        top_logprobs=most and 1 << (most - 1).bit_length(),  # so that few samplers differ
    )
    arguments = [torch.from_numpy(settings)]
    if any(request.guide for request in requests):
        masks = [reply.mask for reply in replies] + [None] * (rows - len(replies))
        arguments.append(torch.from_numpy(packed_masks(masks, width)))
    return sampler, arguments


def extend(replies: Sequence[Generation | None], sampled: Tensor) -> list[Event]:
    """Give each reply its row of what the sampler returned. None passes a row over."""
    values = sampled.cpu().numpy()
    tokens, logprobs = values[..., 0].astype(int).tolist(), values[..., 1].tolist()
    return [
        reply.extend(
            ids[0],
            chances[0],
            list(zip(ids, chances, strict=True))[1 : 1 + top] if (top := reply.request.top_logprobs) else (),
        )
        for reply, ids, chances in zip(replies, tokens, logprobs, strict=False)
        if reply is not None
    ]


def sample(replies: Sequence[Generation], logits: Tensor) -> list[Event]:
    """Extend each reply by one token."""
    sampler, arguments = prepare(replies, logits.shape[1], len(replies))
    return extend(replies, sampler(logits, *(argument.to(logits.device) for argument in arguments)))


def masked(logits: Tensor, masks: Sequence[Mask | None] | None) -> Tensor:
    """The logits, with minus infinity for the tokens that each row's mask does not allow."""
    if not masks or not any(masks):
        return logits
    return _allowed(logits, torch.from_numpy(packed_masks(masks, logits.shape[1])).to(logits.device))


def _allowed(logits: Tensor, masks: Tensor) -> Tensor:
    bits = (masks.long() * EIGHT_TIMES & DIAGONAL).view(torch.uint8)
    return logits.where(bits[:, : logits.shape[1]].bool(), -torch.inf)


def _nucleus(probabilities: Tensor, top_p: Tensor) -> Tensor:
    ordered, order = probabilities.sort(descending=True)
    # A sum can round to 1 early, which must not cut a row that asked for no cut.
    cut = (ordered.cumsum(-1) - ordered >= top_p) & (top_p < 1)
    return probabilities.scatter_(1, order, ordered.masked_fill_(cut, 0))


def _draw(probabilities: Tensor, draws: Tensor) -> Tensor:
    """Inverse CDF, first over blocks and then within one: a running sum over a vocabulary is slow."""
    if spare := -probabilities.shape[1] % BLOCK:
        probabilities = torch.nn.functional.pad(probabilities, (0, spare))
    blocks = probabilities.view(len(draws), -1, BLOCK)
    block, draws = _inverse_cdf(blocks.sum(-1), draws)
    within, _ = _inverse_cdf(blocks.gather(1, block[..., None].expand(-1, 1, BLOCK))[:, 0], draws)
    return block * BLOCK + within


def _inverse_cdf(weights: Tensor, draws: Tensor) -> tuple[Tensor, Tensor]:
    """The entry in which each draw lands, never one of weight zero, and how far into that entry."""
    ends = weights.cumsum(-1)
    goals = draws * ends[:, -1:]
    entry = ((ends > goals) & (weights > 0)).max(-1, keepdim=True).indices
    return entry, (1 - (ends.gather(1, entry) - goals) / weights.gather(1, entry)).clamp(0, LAST_DRAW)
