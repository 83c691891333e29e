"""Any of our losses on Tinker's cross-entropy.

A loss depends on the weights only through its targets' log-probabilities. Cross-entropy therefore has the
same gradient if each target's weight is minus the loss's gradient at that target.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tinker
import torch

from tunewright import Group, Row
from tunewright.base.arrays import Floats
from tunewright.compute.losses import by_row, total_loss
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
    leaf = torch.tensor(np.concatenate(logprobs), requires_grad=True)
    totals = total_loss(loss, TorchOps(leaf.device), groups, leaf)
    [gradient] = torch.autograd.grad(totals["loss"], leaf, materialize_grads=True)
    metrics = {name: torch.as_tensor(value).item() for name, value in totals.items()}
    return metrics, by_row(gradient.numpy(), [row for group in groups for row in group])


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
