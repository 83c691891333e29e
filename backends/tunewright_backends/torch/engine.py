"""What the policy needs from a way of running the network."""

from collections.abc import Sequence
from typing import Protocol

import torch

from tunewright import Row
from tunewright.adapters.adapter import Adapter
from tunewright.compute import Event, Generation


class Engine(Protocol):
    device: torch.device
    shares_prefix: bool
    shapes: dict[str, tuple[int, int]]
    checkpointing: bool

    def put_adapter(self, name: str, adapter: Adapter, trainable: bool) -> dict[str, torch.Tensor]:
        """Add or replace an adapter. For a trainable one, return its float32 tensors by their PEFT keys."""

    def adapter_changed(self, name: str) -> None:
        """Forget whatever was computed from that adapter's old weights."""

    def activation_bytes(self, rows: Sequence[Row]) -> int:
        """Roughly what a backward pass over `rows` must keep, without checkpointing."""

    def target_logprobs(self, rows: Sequence[Row], adapter: str | None, temperature: float) -> torch.Tensor:
        """The log-probabilities of all targets, row after row."""

    def step(self, replies: Sequence[Generation]) -> list[Event]:
        """Extend some of the unfinished replies by one token."""

    def release_memory(self) -> None:
        """Free what is kept only for speed."""

    def describe(self) -> str:
        """The way in which the network is run, in words."""
