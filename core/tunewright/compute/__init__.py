"""Tokens, losses and processes: what a backend is written against. These names are public."""

from tunewright.compute.limits import replies_that_fit
from tunewright.compute.loss_scale import LossScale
from tunewright.compute.losses import total_loss
from tunewright.compute.masks import Mask, forbidden_tokens
from tunewright.compute.policy import (
    MOST_LOGITS,
    Adam,
    Event,
    Guide,
    Loss,
    Metrics,
    Request,
    State,
    target_masks,
)
from tunewright.compute.requests import Generation, RequestTable

__all__ = [
    "MOST_LOGITS", "Adam", "Event", "Generation", "Guide", "Loss", "LossScale", "Mask", "Metrics", "Request",
    "RequestTable", "State", "forbidden_tokens", "replies_that_fit", "target_masks", "total_loss",
]  # fmt: skip
