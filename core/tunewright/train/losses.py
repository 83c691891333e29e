"""The losses of SFT, GRPO and DPO, over the log-probabilities of a group's target tokens."""

from collections.abc import Sequence
from dataclasses import dataclass

from tunewright.compute.policy import Array, ArrayOps, Group


@dataclass(frozen=True)
class CrossEntropy:
    """The negative log-likelihood of the rows' targets."""

    temperature: float = 1.0
    splits_groups: bool = True

    def __call__(self, ops: ArrayOps, group: Group, logprobs: Sequence[Array]) -> dict[str, Array]:
        """Return the weighted sum of the negative log-probabilities."""
        return {"loss": sum(-row.weight * new.sum() for row, new in zip(group, logprobs, strict=True))}


@dataclass(frozen=True)
class PolicyGradient:
    """GRPO's clipped objective, with an optional KL penalty against each row's reference."""

    temperature: float = 1.0
    epsilon: float = 0.2
    beta: float = 0.0
    splits_groups: bool = True

    def __call__(self, ops: ArrayOps, group: Group, logprobs: Sequence[Array]) -> dict[str, Array]:
        """Return the loss of one group, and its KL term if `beta` is not zero."""
        loss: Array = 0.0
        kl: Array = 0.0
        for row, new in zip(group, logprobs, strict=True):
            # Before the first update the old policy is this one, so it needs no pass of its own.
            old = ops.stop_gradient(new) if row.old_logprobs is None else ops.asarray(row.old_logprobs)
            ratio = ops.exp(new - old)
            clipped = ops.clip(ratio, 1 - self.epsilon, 1 + self.epsilon)
            loss = loss - row.weight * ops.minimum(ratio * row.advantage, clipped * row.advantage).sum()
            if row.reference_logprobs is not None:
                gap = ops.asarray(row.reference_logprobs) - new
                kl = kl + row.weight * (ops.exp(gap) - gap - 1).sum()
        return {"loss": loss + self.beta * kl, "kl": kl} if self.beta else {"loss": loss}


@dataclass(frozen=True)
class PreferenceLoss:
    """DPO's sigmoid loss. A group is one pair: chosen rows have the advantage 1, and rejected rows -1."""

    beta: float = 0.1
    temperature: float = 1.0
    splits_groups: bool = False

    def __call__(self, ops: ArrayOps, group: Group, logprobs: Sequence[Array]) -> dict[str, Array]:
        """Return the loss and the metrics of one pair."""
        margin: Array = 0.0
        for row, new in zip(group, logprobs, strict=True):
            assert row.reference_logprobs is not None
            margin = margin + self.beta * row.advantage * (new - ops.asarray(row.reference_logprobs)).sum()
        weight = group[0].weight
        return {
            "loss": -weight * ops.log_sigmoid(margin),
            "margin": weight * margin,
            "preferred": weight * (margin > 0),
        }
