"""Tokens, losses and processes: what a backend is written against. These names are public."""

from tunewright.base.cache import cache_folder
from tunewright.compute.limits import replies_that_fit
from tunewright.compute.loss_scale import LossScale
from tunewright.compute.masks import Mask, forbidden_tokens
from tunewright.compute.policy import MOST_LOGITS, Guide, target_masks
from tunewright.compute.requests import Generation, RequestTable

__all__ = [
    "MOST_LOGITS",
    "Generation",
    "Guide",
    "LossScale",
    "Mask",
    "RequestTable",
    "cache_folder",
    "forbidden_tokens",
    "replies_that_fit",
    "target_masks",
]
