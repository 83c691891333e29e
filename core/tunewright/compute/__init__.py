"""Tokens, losses and processes: what a backend is written against. These names are public."""

from tunewright.base.files import cache_folder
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
    "target_masks",
]
