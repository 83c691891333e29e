"""Token masks: which tokens a constraint allows at one position."""

from collections.abc import Collection, Sequence

import numpy as np
from numpy.typing import NDArray

Mask = bytes
"""The tokens that may come next: bit t mod 8 of byte t div 8 allows token t."""
FORCED: Mask = b""  # stands for the mask of a token that was not sampled at all


def mask_of(tokens: Collection[int]) -> Mask:
    """The mask that allows these tokens and no others."""
    bits = np.zeros(max(tokens) + 1, bool)
    bits[list(tokens)] = True
    return np.packbits(bits, bitorder="little").tobytes()


def allowed_tokens(mask: Mask) -> list[int]:
    """The tokens that the mask allows."""
    return [*map(int, np.flatnonzero(np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little")))]


def is_forced(mask: Mask) -> bool:
    """Whether the mask leaves no choice."""
    return int.from_bytes(mask).bit_count() <= 1


def forbidden_tokens(masks: Sequence[Mask | None], width: int) -> NDArray[np.bool_]:
    """A row of `width` for each mask, true where the logit is to be minus infinity. None forbids nothing."""
    forbidden = np.zeros((len(masks), width), bool)
    for row, mask in zip(forbidden, masks, strict=True):
        if mask is not None:
            row[:] = np.unpackbits(np.frombuffer(mask, np.uint8), count=width, bitorder="little") == 0
    return forbidden
