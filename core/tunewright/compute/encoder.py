"""What a backend computes for the encoder student: a sentence encoder with LoRA and a small head."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from tunewright.base.arrays import Floats
from tunewright.compute.policy import Policy, Row


@dataclass(frozen=True, eq=False)
class LabelledRow(Row):
    """A text to train an encoder on. Its one target is the whole answer."""

    expected: Floats = field(kw_only=True)  # the right probability of each of the head's labels


class EncoderPolicy(Policy, Protocol):
    """A policy that samples nothing. It trains on `LabelledRow`s, and answers through `read`."""

    def tokenize(self, texts: Sequence[str]) -> list[list[int]]:
        """Each text's tokens, however many, without the special ones."""

    def read(self, texts: Sequence[Sequence[int]], adapter: str | None) -> tuple[Floats, Floats]:
        """A row for each text of the head's logits, and of its vector of length 1.

        Without an adapter there is no head, and the logits have no columns.
        """
