"""Any of our losses on Tinker's cross-entropy.

A loss depends on the weights only through its targets' log-probabilities. Cross-entropy therefore has the
same gradient if each target's weight is minus the loss's gradient at that target.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import tinker
import torch

from tunewright import Group, Row
from tunewright.base.arrays import Floats
from tunewright.compute.policy import Loss, Metrics
from tunewright.train.losses import CrossEntropy, PolicyGradient
from tunewright_backends.torch.policy import TorchOps


def has_fixed_gradient(loss: Loss, rows: Sequence[Row]) -> bool:
    """Whether the gradients are the same at all log-probabilities, which saves a pass to find those."""
    if type(loss) is PolicyGradient:
        return not loss.beta and all(row.old_logprobs is None for row in rows)
    return type(loss) is CrossEntropy


def differentiate(
    loss: Loss, groups: Sequence[Group], logprobs: Sequence[Floats]
) -> tuple[Metrics, list[Floats]]:
    """The loss's metrics at these log-probabilities, and its gradient at each. Rows are in order."""
    ops = TorchOps(torch.device("cpu"))
    leaves = [torch.tensor(values, requires_grad=True) for values in logprobs]
    remaining = iter(leaves)
    totals: dict[str, Any] = defaultdict(float)
    for group in groups:
        for name, value in loss(ops, group, [next(remaining) for _ in group]).items():
            totals[name] = totals[name] + value
    gradients = torch.autograd.grad(totals["loss"], leaves, materialize_grads=True)
    metrics = {name: torch.as_tensor(value).item() for name, value in totals.items()}
    return metrics, [gradient.numpy() for gradient in gradients]


def datum(row: Row, weights: Floats) -> Any:
    """A row as Tinker takes it: position n of the input predicts token n + 1."""
    dense = np.zeros(row.targets[-1], np.float32)
    dense[positions(row)] = weights
    tokens = list(row.tokens[: row.targets[-1] + 1])
    inputs = {"target_tokens": np.array(tokens[1:], np.int64), "weights": dense}
    return tinker.Datum(tinker.ModelInput.from_ints(tokens[:-1]), inputs)


def positions(row: Row) -> list[int]:
    """Where a row's targets lie in the arrays of its datum."""
    return [target - 1 for target in row.targets]
