"""Seeds derived from names, so that no result depends on what was drawn before it."""

import hashlib
import random
from collections.abc import Sequence
from typing import TypeVar

T = TypeVar("T")


def derive_seed(*parts: object) -> int:
    """Derive a 63-bit seed from the given values. It is the same in every process and on every machine."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8]) >> 1


def seeded_sample(items: Sequence[T], limit: int | None, seed: int) -> list[T]:
    """Draw `limit` items at random and return them in their original order. None returns all items."""
    if limit is None or limit >= len(items):
        return list(items)
    chosen = random.Random(derive_seed("sample", seed)).sample(range(len(items)), limit)
    return [items[index] for index in sorted(chosen)]
