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


def packed_masks(masks: Sequence[Mask | None], width: int) -> NDArray[np.uint8]:
    """The masks as the rows of one array, each with a bit for `width` tokens. None allows all of them."""
    size = -(-width // 8)
    rows = [b"\xff" * size if mask is None else mask[:size].ljust(size, b"\0") for mask in masks]
    return np.frombuffer(bytearray().join(rows), np.uint8).reshape(len(masks), size)


def forbidden_tokens(masks: Sequence[Mask | None], width: int) -> NDArray[np.bool_]:
    """A row of `width` for each mask, true where the logit is to be minus infinity. None forbids nothing."""
    return np.unpackbits(~packed_masks(masks, width), axis=1, count=width, bitorder="little").view(bool)
