"""What a local backend computes. It sees tokens, never messages."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

from tunewright.adapters.adapter import Adapter
from tunewright.base.arrays import Floats
from tunewright.base.episodes import Finish
from tunewright.compute.masks import Mask

Array = Any
"""An array of the backend's own library, such as a torch tensor or an MLX array."""
Metrics = dict[str, float]
"""Numbers by name, such as a step's loss and reward."""

MOST_LOGITS = 1 << 24
"""The most logits that a backend should hold at once, when it scores targets."""

TRAINABLE = "<trainable>"
"""The name by which requests refer to the adapter that is being trained."""


class Guide(Protocol):
    """The state of one reply under a constraint."""

    def mask(self) -> Mask:
        """The tokens that may come next."""

    def advance(self, token: int) -> bool:
        """Take the sampled token. False ends the request early, so that its caller can go on."""


@dataclass(frozen=True)
class Request:
    """A request to sample one reply to a prompt of token ids.

    So that every backend samples alike, token n is drawn by inverse CDF with the nth value of
    `numpy.random.default_rng(seed).random()`.
    """

    prompt: Sequence[int]
    max_tokens: int
    stop_tokens: frozenset[int] = frozenset()
    temperature: float = 0.0  # 0 is greedy
    top_p: float = 1.0
    seed: int = 0
    adapter: str | None = None  # None is the base model
    top_logprobs: int = 0
    guide: Guide | None = None  # only for a policy that sets `obeys_constraints`


@dataclass(slots=True)  # a frozen one takes five times as long to make
class Event:
    """One token that was sampled for a request. The stop token gives an event too.

    `logprob` is taken at the request's temperature, or at 1 if the request is greedy.
    """

    request: int
    token: int
    logprob: float
    finish: Finish | None = None
    top: Sequence[tuple[int, float]] = ()
    mask: Mask | None = None  # under a constraint: the tokens that `logprob` is normalised over


@dataclass(frozen=True, eq=False)
class Row:
    """One token sequence to train on or to score, with the positions whose tokens are predicted.

    The arrays of log-probabilities that a loss reads have one entry for each of `targets`.
    """

    tokens: Sequence[int]
    targets: Sequence[int]  # ascending positions in `tokens`, all above 0, whose tokens are predicted
    weight: float = 1.0  # the row's share of the step's loss, for each target
    advantage: float = 0.0
    old_logprobs: Floats | None = None
    reference_logprobs: Floats | None = None
    masks: Sequence[Mask | None] | None = None  # the tokens that the sampler allowed at each target


Group = Sequence[Row]
"""Rows that may share a prefix, such as the episodes of one example."""


class ArrayOps(Protocol):
    """The array functions that a loss may use besides arithmetic and `.sum()`, on any backend."""

    def asarray(self, values: Floats, /) -> Array:
        """Convert a NumPy array to the backend's array type."""

    def exp(self, x: Array, /) -> Array:
        """Return the exponential of each element."""

    def minimum(self, x: Array, y: Array, /) -> Array:
        """Return the element-wise minimum of two arrays."""

    def clip(self, x: Array, low: float, high: float, /) -> Array:
        """Limit each element to the range from `low` to `high`."""

    def log_sigmoid(self, x: Array, /) -> Array:
        """Return the logarithm of the sigmoid of each element."""

    def stop_gradient(self, x: Array, /) -> Array:
        """Return the same values, with no gradient flowing back through them."""


class Loss(Protocol):
    """A training loss, computed from the log-probabilities of one group of rows at a time.

    The step's loss is the sum over its groups. Put any normaliser into the rows' weights, so that splitting
    the step into micro-batches does not change the gradient.
    """

    @property
    def temperature(self) -> float:
        """Logits are divided by this before the log-probabilities are taken."""

    @property
    def splits_groups(self) -> bool:
        """Whether the rows of one group may go to different micro-batches."""

    def __call__(self, ops: ArrayOps, group: Group, logprobs: Sequence[Array]) -> dict[str, Array]:
        """Return scalars that are summed over the groups. The one named "loss" is differentiated."""


@dataclass(frozen=True)
class Adam:
    """The settings of one AdamW step. The global gradient norm is clipped first."""

    lr: float
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0
    max_grad_norm: float | None = 1.0


@dataclass(frozen=True)
class State:
    """The adapter in training and its optimiser state. Without moments, the optimiser starts anew.

    The moments have the same keys as the adapter's weights.
    """

    adapter: Adapter
    first_moments: Mapping[str, Floats] = field(default_factory=dict)
    second_moments: Mapping[str, Floats] = field(default_factory=dict)
    step: int = 0


@runtime_checkable
class Policy(Protocol):
    """A loaded base model with named adapters, which samples tokens and trains one of the adapters."""

    shares_prefix: bool  # whether a group's common prefix is computed once

    def linear_shapes(self) -> dict[str, tuple[int, int]]:
        """Return (inputs, outputs) for each layer that LoRA can adapt, by its module path in transformers."""

    def add_adapter(self, name: str, adapter: Adapter) -> None:
        """Add or replace a frozen adapter."""

    def submit(self, request: Request) -> int:
        """Queue a sampling request, and return the id that its events will carry."""

    def step(self) -> list[Event]:
        """Advance the batch. Requests join and leave between steps; a step may yield no event."""

    def cancel(self, request: int) -> None:
        """Stop sampling for a request, if it is still running."""

    def logprobs(
        self, groups: Sequence[Group], adapter: str | None, temperature: float = 1.0
    ) -> list[Floats]:
        """The log-probabilities of each row's targets, rows in order across the groups."""

    def forward_backward(self, groups: Sequence[Group], loss: Loss) -> Metrics:
        """Add to the trainable adapter's gradient, in one pass. Raises OutOfMemory if that does not fit."""

    def zero_grad(self) -> None:
        """Discard the accumulated gradient."""

    def optim_step(self, params: Adam) -> Metrics:
        """Apply and clear the gradient, and report `grad_norm`. A non-finite gradient is not applied."""

    def get_state(self) -> State:
        """Return the adapter in training and its optimiser state."""

    def set_state(self, state: State) -> None:
        """Make `state.adapter` the adapter named TRAINABLE."""


def target_masks(rows: Sequence[Row]) -> list[Mask | None] | None:
    """The mask of every target, row after row, or None if no row is constrained."""
    if not any(row.masks for row in rows):
        return None
    return [mask for row in rows for mask in row.masks or [None] * len(row.targets)]
