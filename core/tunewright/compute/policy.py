"""What a local backend computes. It sees tokens, never messages."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

from tunewright.adapters.adapter import Adapter
from tunewright.base.arrays import Floats
from tunewright.base.episodes import Finish

Array = Any  # an array of the backend's own library
Metrics = dict[str, float]

TRAINABLE = "<trainable>"  # the name of the adapter in training


@dataclass(frozen=True)
class Request:
    """Sample a reply. Token n is drawn by inverse CDF with the nth `default_rng(seed).random()`."""

    prompt: Sequence[int]
    max_tokens: int
    stop_tokens: frozenset[int] = frozenset()
    temperature: float = 0.0  # 0 is greedy
    top_p: float = 1.0
    seed: int = 0
    adapter: str | None = None  # None is the base model
    top_logprobs: int = 0


@dataclass(frozen=True)
class Event:
    """One sampled token, a stop token too. `logprob` is at the request's temperature (1 when greedy)."""

    request: int
    token: int
    logprob: float
    finish: Finish | None = None
    top: Sequence[tuple[int, float]] = ()


@dataclass(frozen=True, eq=False)
class Row:
    """One token sequence. The arrays that a loss reads have one entry for each of `targets`."""

    tokens: Sequence[int]
    targets: Sequence[int]  # ascending positions in `tokens`, all above 0, whose tokens are predicted
    weight: float = 1.0  # the row's share of the step's loss, for each target
    advantage: float = 0.0
    old_logprobs: Floats | None = None
    reference_logprobs: Floats | None = None


Group = Sequence[Row]  # rows that may share a prefix


class ArrayOps(Protocol):
    """The few functions, beyond arithmetic and `.sum()`, that losses are written against."""

    def asarray(self, values: Floats, /) -> Array: ...
    def exp(self, x: Array, /) -> Array: ...
    def minimum(self, x: Array, y: Array, /) -> Array: ...
    def clip(self, x: Array, low: float, high: float, /) -> Array: ...
    def log_sigmoid(self, x: Array, /) -> Array: ...
    def stop_gradient(self, x: Array, /) -> Array: ...


class Loss(Protocol):
    """A sum over groups. Normalisers are in the rows' weights, so micro-batching changes nothing."""

    @property
    def temperature(self) -> float:
        """Logits are divided by this before the log-probabilities are taken."""

    @property
    def splits_groups(self) -> bool:
        """Whether the rows of one group may go to different micro-batches."""

    def __call__(self, ops: ArrayOps, group: Group, logprobs: Sequence[Array]) -> dict[str, Array]:
        """Scalars that add up over groups. "loss" is the one to differentiate."""


@dataclass(frozen=True)
class Adam:
    """AdamW with bias correction, after clipping the global gradient norm."""

    lr: float
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0
    max_grad_norm: float | None = 1.0


@dataclass(frozen=True)
class State:
    """The trainable adapter and its Adam moments, under the same PEFT keys. No moments means a new start."""

    adapter: Adapter
    first_moments: Mapping[str, Floats] = field(default_factory=dict)
    second_moments: Mapping[str, Floats] = field(default_factory=dict)
    step: int = 0


@runtime_checkable
class Policy(Protocol):
    """One base model and its named adapters, one of them trainable."""

    shares_prefix: bool  # whether a group's common prefix is computed once

    def linear_shapes(self) -> dict[str, tuple[int, int]]:
        """(inputs, outputs) of each layer that LoRA can adapt, by its transformers module path."""

    def add_adapter(self, name: str, adapter: Adapter) -> None:
        """Add or replace a frozen adapter."""

    def submit(self, request: Request) -> int: ...

    def step(self) -> list[Event]:
        """Advance the batch. Requests join and leave between steps; a step may yield no event."""

    def cancel(self, request: int) -> None: ...

    def logprobs(
        self, groups: Sequence[Group], adapter: str | None, temperature: float = 1.0
    ) -> list[Floats]:
        """The log-probabilities of each row's targets, rows in order across the groups."""

    def forward_backward(self, groups: Sequence[Group], loss: Loss) -> Metrics:
        """Add to the trainable adapter's gradient, in one pass. Raises OutOfMemory if that does not fit."""

    def zero_grad(self) -> None: ...

    def optim_step(self, params: Adam) -> Metrics:
        """Apply and clear the gradient, and report `grad_norm`. A non-finite gradient is not applied."""

    def get_state(self) -> State: ...

    def set_state(self, state: State) -> None:
        """Make `state.adapter` the adapter named TRAINABLE."""
