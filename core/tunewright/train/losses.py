"""The losses of SFT, GRPO and DPO, over the log-probabilities of target tokens."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tunewright.base.arrays import Floats
from tunewright.compute.losses import FlatLoss, for_each_target
from tunewright.compute.policy import Array, ArrayOps, Row


@dataclass(frozen=True)
class CrossEntropy(FlatLoss):
    """The negative log-likelihood of the rows' targets."""

    temperature: float = 1.0
    splits_groups: bool = True

    def target_terms(self, ops: ArrayOps, rows: Sequence[Row], logprobs: Array) -> dict[str, Array]:
        """Return the weighted negative log-probabilities."""
        return {"loss": ops.asarray(for_each_target(rows, [-row.weight for row in rows])) * logprobs}


class ConstraintRow(Row):
    """A reply without its masks and with the advantage 1, or under them and with the advantage -1.

    The difference of their log-probabilities is that of all the tokens that the constraint allows, whichever
    was sampled. So the pair teaches the model to keep to the constraint, and does not reward the sample.
    """


@dataclass(frozen=True)
class PolicyGradient(FlatLoss):
    """GRPO's clipped objective, with an optional KL penalty against each row's reference."""

    temperature: float = 1.0
    epsilon: float = 0.2
    beta: float = 0.0
    splits_groups: bool = True

    def target_terms(self, ops: ArrayOps, rows: Sequence[Row], logprobs: Array) -> dict[str, Array]:
        """Return the loss, with its terms for the KL penalty and the constraint where it has them."""
        weight = ops.asarray(for_each_target(rows, [row.weight for row in rows]))
        advantage = ops.asarray(for_each_target(rows, [row.advantage for row in rows]))
        # Before the first update the old policy is this one, so it needs no pass of its own.
        ratio = ops.exp(logprobs - _stored(ops, rows, [row.old_logprobs for row in rows], logprobs))
        clipped = ops.clip(ratio, 1 - self.epsilon, 1 + self.epsilon)
        terms = {"loss": -weight * ops.minimum(ratio * advantage, clipped * advantage)}
        if any(teaches := [isinstance(row, ConstraintRow) for row in rows]):
            terms["constraint_loss"] = (
                -ops.asarray(for_each_target(rows, teaches)) * weight * advantage * logprobs
            )
        if not self.beta:
            return terms
        gap = _stored(ops, rows, [row.reference_logprobs for row in rows], logprobs) - logprobs
        kl = weight * (ops.exp(gap) - gap - 1)
        return terms | {"loss": terms["loss"] + self.beta * kl, "kl": kl}


@dataclass(frozen=True)
class PreferenceLoss(FlatLoss):
    """DPO's sigmoid loss. A group is one pair: chosen rows have the advantage 1, and rejected rows -1."""

    beta: float = 0.1
    temperature: float = 1.0
    splits_groups: bool = False

    def target_terms(self, ops: ArrayOps, rows: Sequence[Row], logprobs: Array) -> dict[str, Array]:
        """Return each target's part of its pair's margin."""
        signs = ops.asarray(for_each_target(rows, [self.beta * row.advantage for row in rows]))
        reference = _stored(ops, rows, [row.reference_logprobs for row in rows], logprobs)
        return {"margin": signs * (logprobs - reference)}

    def group_terms(self, ops: ArrayOps, weights: Array, sums: dict[str, Array]) -> dict[str, Array]:
        """Return the loss and the metrics of each pair."""
        margin = sums["margin"]
        return {
            "loss": -weights * ops.log_sigmoid(margin),
            "margin": weights * margin,
            "preferred": weights * (margin > 0),
        }


def _stored(ops: ArrayOps, rows: Sequence[Row], stored: Sequence[Floats | None], logprobs: Array) -> Array:
    """The rows' stored log-probabilities. A row that has none takes the present ones, as constants."""
    lacking = for_each_target(rows, [values is None for values in stored])
    known = np.zeros_like(lacking)
    known[lacking == 0] = np.concatenate([[], *(values for values in stored if values is not None)])
    return ops.asarray(known) + ops.asarray(lacking) * ops.stop_gradient(logprobs)
