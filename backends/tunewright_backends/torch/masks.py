"""Applying a constraint's masks to logits."""

from collections.abc import Sequence

import torch

from tunewright.compute import Mask, forbidden_tokens


def masked(logits: torch.Tensor, masks: Sequence[Mask | None] | None) -> torch.Tensor:
    """The logits, with minus infinity for the tokens that each row's mask does not allow."""
    if not masks or not any(masks):
        return logits
    forbidden = torch.from_numpy(forbidden_tokens(masks, logits.shape[-1])).to(logits.device)
    return logits.masked_fill(forbidden, -torch.inf)
