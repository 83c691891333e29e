"""What a training method writes: the rows of a step, and their loss."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from types import SimpleNamespace
from typing import Any, Generic, TypeVar, cast

import numpy as np

from tunewright.base.arrays import Floats
from tunewright.chat.local import LocalModel
from tunewright.compute.policy import TRAINABLE, ArrayOps, Group, Loss, Metrics, Row
from tunewright.train.microbatch import batched_logprobs, share_groups
from tunewright.train.options import TrainOptions
from tunewright.train.training import Training

OptionsT = TypeVar("OptionsT", bound=TrainOptions)
REFERENCE = "<reference>"
NUMPY = cast(
    ArrayOps,
    SimpleNamespace(
        asarray=np.asarray,
        exp=np.exp,
        minimum=np.minimum,
        clip=np.clip,
        log_sigmoid=lambda x: -np.logaddexp(0, -x),
        stop_gradient=np.asarray,
    ),
)


@dataclass(frozen=True)
class Batch:
    """The rows and the loss of one training step.

    The rows' weights must include the normaliser of the whole step, such as one over its number of tokens.
    """

    groups: Sequence[Group]  # empty when there is nothing to learn from
    loss: Loss
    metrics: Metrics = field(default_factory=dict)  # logged beside those of the loss
    updates: int = 1  # optimiser steps to take on these rows


class Method(Generic[OptionsT]):
    """The base class of training methods. A method says which rows a step trains on, and with which loss.

    Override `prepare` if the rows are known before training, as in SFT and DPO. Override `batch` and
    `validate` if they are sampled, as in GRPO. The training loop takes care of micro-batches, the optimiser,
    checkpoints and logging.
    """

    def __init__(self, training: Training, model: LocalModel) -> None:
        self.training = training
        self.options = cast(OptionsT, training.options)
        self.model = model

    def prepare(self, rows: Sequence[Sequence[Row]]) -> Batch:
        """Build a batch from the rows of some examples: set the rows' weights and choose the loss."""
        raise NotImplementedError(f"{type(self).__name__} needs a `prepare` method")

    def batch(self, step: int) -> Batch:
        """The batch of a step, counted from 0."""
        return self.prepare([self.training.rows[example.id] for example in self.training.batch(step)])

    def validate(self) -> Mapping[str, Any]:
        """Return metrics on the validation examples. They must include `reward` or `loss`.

        With each row's score under `rows`, as here, the loop can tell a change from noise.
        """
        batch = self.prepare(list(self.training.validation_rows.values()))
        logprobs = iter(self.logprobs(batch.groups, TRAINABLE, batch.loss.temperature))
        splits = batch.loss.splits_groups
        parts = [[row] for group in batch.groups for row in group] if splits else batch.groups
        totals: Metrics = defaultdict(float)
        losses, scores = [], []
        for part in parts:
            values = [next(logprobs) for _ in part]
            metrics = batch.loss(NUMPY, part, values)
            for name, value in metrics.items():
                totals[name] += float(value)
            losses.append(len(parts) * float(metrics["loss"]))
            scores.append(self.score(losses[-1], values))
        return {**totals, "rows": {"score": _rounded(scores), "loss": _rounded(losses)}}

    def score(self, loss: float, logprobs: Sequence[Floats]) -> float:
        """How well the adapter did on one validation row, or on one group that the loss does not split."""
        return -loss

    def reason_to_stop(self) -> str | None:
        """Why the remaining steps would teach nothing, if they would not. It is asked before each step."""
        return None

    def logprobs(
        self, groups: Sequence[Group], adapter: str | None, temperature: float = 1.0
    ) -> list[Floats]:
        """The log-probabilities of each row's targets under an adapter, with no gradient."""
        world, budget = self.training.world, self.options.token_budget
        return world.join(
            batched_logprobs(self.model.policy, share_groups(world, groups), adapter, temperature, budget)
        )

    def with_logprobs(
        self, groups: Sequence[Group], field: str, adapter: str | None, temperature: float = 1.0
    ) -> list[Group]:
        """Return the groups with each row's log-probabilities under `adapter` stored in the named field."""
        values: Iterator[Any] = iter(self.logprobs(groups, adapter, temperature))
        return [[replace(row, **{field: next(values)}) for row in group] for group in groups]

    @cached_property
    def reference(self) -> str | None:
        """The name of the adapter that training started from, also after resuming. None is the base model."""
        if self.training.start is None:
            return None
        self.model.policy.add_adapter(REFERENCE, self.training.start)
        return REFERENCE


def _rounded(values: Sequence[float]) -> list[float]:
    return [round(value, 4) for value in values]
