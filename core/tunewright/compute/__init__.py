"""Tokens, losses and processes: what a backend is written against. These names are public."""

from tunewright.compute.masks import Mask, forbidden_tokens
from tunewright.compute.policy import Guide, target_masks
from tunewright.compute.requests import Generation, RequestTable

__all__ = ["Generation", "Guide", "Mask", "RequestTable", "forbidden_tokens", "target_masks"]
