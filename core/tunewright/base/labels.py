"""Telling a set of labels from free text."""

from collections.abc import Sequence
from typing import Any

MOST_LABELS = 2000
LONGEST_LABEL = 200  # characters
MOST_LABEL_WORDS = 6


def label_set(replies: Sequence[Any]) -> list[str]:
    """The distinct replies, if they are two or more short texts that repeat. Otherwise nothing."""
    if not all(isinstance(reply, str) and len(reply) <= LONGEST_LABEL for reply in replies):
        return []
    labels = sorted(set(replies))
    return labels if 2 <= len(labels) <= min(MOST_LABELS, len(replies) * 2 / 3) else []
