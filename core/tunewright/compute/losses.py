"""Computing a loss for all the groups of a pass."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence

import numpy as np

from tunewright.base.arrays import Floats
from tunewright.compute.policy import Array, ArrayOps, Group, Loss, Row


class FlatLoss(ABC):
    """A loss that takes the same number of operations for any number of rows.

    It has terms for each target, which are summed within each group.
    """

    @abstractmethod
    def target_terms(self, ops: ArrayOps, rows: Sequence[Row], logprobs: Array) -> dict[str, Array]:
        """Arrays with one entry for each target of `rows`, as `logprobs` has."""

    def group_terms(self, ops: ArrayOps, weights: Array, sums: dict[str, Array]) -> dict[str, Array]:
        """The loss and the metrics of each group, from its first row's weight and its summed terms."""
        return sums

    def __call__(self, ops: ArrayOps, group: Group, logprobs: Sequence[Array]) -> dict[str, Array]:
        """Return the loss and the metrics of one group."""
        rows = (self.target_terms(ops, [row], values) for row, values in zip(group, logprobs, strict=True))
        sums = _added({name: terms.sum() for name, terms in row.items()} for row in rows)
        return self.group_terms(ops, group[0].weight, sums)


def total_loss(loss: Loss, ops: ArrayOps, groups: Sequence[Group], logprobs: Array) -> dict[str, Array]:
    """The loss and the metrics, summed over the groups. `logprobs` has all their targets, row after row."""
    rows = [row for group in groups for row in group]
    call: object = type(loss).__call__  # a subclass may have one of its own
    if not isinstance(loss, FlatLoss) or call is not FlatLoss.__call__:
        parts = iter(by_row(logprobs, rows))
        return _added(loss(ops, group, [next(parts) for _ in group]) for group in groups)
    sizes = [sum(len(row.targets) for row in group) for group in groups]
    membership = ops.asarray(np.eye(len(groups), dtype=np.float32).repeat(sizes, 1))
    sums = {name: membership @ terms for name, terms in loss.target_terms(ops, rows, logprobs).items()}
    weights = ops.asarray(np.array([group[0].weight for group in groups], np.float32))
    return {name: terms.sum() for name, terms in loss.group_terms(ops, weights, sums).items()}


def by_row(values: Array, rows: Sequence[Row]) -> list[Array]:
    """Split an array with one entry for each target of `rows`."""
    ends = itertools.accumulate((len(row.targets) for row in rows), initial=0)
    return [values[start:end] for start, end in itertools.pairwise(ends)]


def for_each_target(rows: Sequence[Row], values: Sequence[float]) -> Floats:
    """Repeat each row's value for its targets."""
    return np.array(values, np.float32).repeat([len(row.targets) for row in rows])


def _added(parts: Iterable[dict[str, Array]]) -> dict[str, Array]:
    totals: dict[str, Array] = {}
    for part in parts:
        totals |= {name: totals.get(name, 0.0) + value for name, value in part.items()}
    return totals
