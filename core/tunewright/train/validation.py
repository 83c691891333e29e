"""Scoring a model on rows that it does not learn from."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any, cast

import numpy as np

from tunewright.base.episodes import Demonstration
from tunewright.base.errors import Ungraded
from tunewright.chat.local import LocalModel
from tunewright.chat.rows import demonstration_rows
from tunewright.compute.policy import TRAINABLE, ArrayOps, Group, Loss, Metrics, Policy
from tunewright.compute.world import World
from tunewright.train.encoding import truncate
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


def mean_logprob(model: LocalModel, demonstration: Demonstration, adapter: str | None = None) -> float:
    """The mean log-probability of the tokens that SFT would train on."""
    template = model.guides_for(adapter).template
    limit = template.context_length
    rows = [truncate(row, limit) for row in demonstration_rows(template, demonstration)]
    if not (rows := [row for row in rows if row.targets]):
        raise Ungraded(f"the model's context of {limit} tokens ends before the answer")
    values = model.policy.logprobs([rows], adapter)
    return float(sum(part.sum() for part in values)) / sum(map(len, values))
