"""Judging the adapter in training on rows that it does not learn from."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any, cast

import numpy as np

from tunewright.compute.policy import TRAINABLE, ArrayOps, Group, Loss, Metrics, Policy
from tunewright.compute.world import World
from tunewright.train.microbatch import batched_logprobs, share_groups, sum_metrics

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


def loss_metrics(policy: Policy, world: World, groups: Sequence[Group], loss: Loss, budget: int) -> Metrics:
    """Compute the metrics that `forward_backward` would report, without a gradient."""
    groups = share_groups(world, groups, loss.splits_groups)
    values = iter(batched_logprobs(policy, groups, TRAINABLE, loss.temperature, budget))
    totals: Metrics = defaultdict(float)
    for group in groups:
        for name, value in loss(NUMPY, group, [next(values) for _ in group]).items():
            totals[name] += float(value)
    return sum_metrics(world, dict(totals))


def best_step(validations: Sequence[Mapping[str, Any]]) -> int | None:
    """The step with the highest reward, or else the lowest loss. Of equals, the latest."""
    merits = [(line["reward"] if "reward" in line else -line["loss"], line["step"]) for line in validations]
    return int(max(merits)[1]) if merits else None
