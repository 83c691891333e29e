"""A step's groups, cut into passes that fit in memory. The cuts never change the gradient."""

import itertools
import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence

from tunewright.base.arrays import Floats
from tunewright.base.errors import OutOfMemory
from tunewright.compute.policy import Group, Loss, Metrics, Policy, Row
from tunewright.compute.world import World

log = logging.getLogger(__name__)


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    differences = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


def micro_batches(
    groups: Sequence[Group], budget: int, *, shares_prefix: bool, splits_groups: bool = True
) -> Iterator[list[Group]]:
    """Split groups, in order, into micro-batches of at most `budget` computed tokens where possible."""
    batch: list[list[Row]] = []
    used = 0
    for group in groups:
        current: list[Row] = []
        for part in [[row] for row in group] if splits_groups else [list(group)]:
            cost = _cost(current, part, shares_prefix)
            # A prompt that fills the budget would otherwise be computed again for each of its replies.
            least = len(current[0].tokens) + budget // 4 if shares_prefix and current else 0
            if used and used + cost > max(budget, least):
                yield [rows for rows in [*batch, current] if rows]
                batch, current, used = [], [], 0
                cost = _cost(current, part, shares_prefix)
            current += part
            used += cost
        batch.append(current)
    if used:
        yield [rows for rows in batch if rows]


def _cost(present: list[Row], added: list[Row], shares_prefix: bool) -> int:
    """The tokens of the added rows, less what each shares with the first row or with the one before it."""
    rows = [*present[-1:], *added]
    first = (present or added)[0]
    shared = [
        max(shared_length(first.tokens, row.tokens), shared_length(before.tokens, row.tokens))
        for before, row in itertools.pairwise(rows if shares_prefix else ())
    ]
    return sum(len(row.tokens) for row in added) - sum(shared)


def accumulate(policy: Policy, groups: Sequence[Group], loss: Loss, budget: int) -> tuple[Metrics, int]:
    """Compute the step's gradient. Returns its metrics, and the budget that turned out to fit."""
    while True:
        totals: Metrics = defaultdict(float)
        batches = micro_batches(
            groups, budget, shares_prefix=policy.shares_prefix, splits_groups=loss.splits_groups
        )
        for batch in batches:
            try:
                metrics = policy.forward_backward(batch, loss)
            except OutOfMemory:
                if budget == 1 or (len(batch) == 1 and (len(batch[0]) == 1 or not loss.splits_groups)):
                    raise
                break
            for name, value in metrics.items():
                totals[name] += value
        else:
            return dict(totals), budget
        # The failed pass may have left a part of its gradient behind.
        policy.zero_grad()
        budget = max(1, budget // 2)
        log.warning(f"Out of memory: trying the step again with passes of {budget} tokens.")


def batched_logprobs(
    policy: Policy, groups: Sequence[Group], adapter: str | None, temperature: float, budget: int
) -> list[Floats]:
    values: list[Floats] = []
    for batch in micro_batches(groups, budget, shares_prefix=policy.shares_prefix):
        try:
            values += policy.logprobs(batch, adapter, temperature)
            continue
        except OutOfMemory:
            if budget == 1:
                raise
        # Outside the handler, whose traceback holds on to the failed pass's memory.
        values += batched_logprobs(policy, batch, adapter, temperature, budget // 2)
    return values


def share_groups(world: World, groups: Sequence[Group], splits_groups: bool = True) -> Sequence[Group]:
    """This process's part of a step. The rows' weights are of the whole step, so the parts' gradients add."""
    if not splits_groups:
        return world.share(groups)
    rows = world.share([(index, row) for index, group in enumerate(groups) for row in group])
    return [[row for _, row in part] for _, part in itertools.groupby(rows, key=lambda pair: pair[0])]


def sum_metrics(world: World, metrics: Metrics) -> Metrics:
    parts = world.gather(metrics)
    return {name: sum(part.get(name, 0.0) for part in parts) for named in parts for name in named}
