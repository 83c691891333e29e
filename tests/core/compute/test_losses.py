"""Losses over flat arrays, and masks as one batch."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tunewright import Row
from tunewright.compute import forbidden_tokens, total_loss
from tunewright.compute.losses import by_row
from tunewright.compute.masks import mask_of
from tunewright.train.losses import CrossEntropy, PolicyGradient, PreferenceLoss
from tunewright_backends.torch.policy import TorchOps

OPS = TorchOps(torch.device("cpu"))
each_loss = pytest.mark.parametrize("loss", [CrossEntropy(), PolicyGradient(beta=0.1), PreferenceLoss()])


def pairs(count):
    """Groups of two rows, of which every third has no old log-probabilities, and their targets' values."""
    noise = np.random.default_rng(0)

    def values(size):
        return -noise.random(size, np.float32)

    rows = [
        Row(
            [0] * 9,
            range(1, 2 + n % 7),
            0.1 + n // 2,
            (-1) ** n,
            values(size) if n % 3 else None,
            values(size),
        )
        for n in range(count)
        for size in [1 + n % 7]
    ]
    logprobs = torch.tensor(values(sum(len(row.targets) for row in rows)), requires_grad=True)
    return [rows[start : start + 2] for start in range(0, count, 2)], logprobs


class Counting(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.count += 1
        return operation(*args, **kwargs or {})


@each_loss
def test_a_loss_takes_as_many_operations_for_512_rows_as_for_8(loss):
    counts = []
    for groups, logprobs in (pairs(8), pairs(512)):
        with Counting() as counting:
            total_loss(loss, OPS, groups, logprobs)["loss"].backward()
        counts.append(counting.count)
    assert counts[0] == counts[1] > 0


@each_loss
def test_all_groups_at_once_equal_one_at_a_time(loss):
    groups, logprobs = pairs(12)
    parts = iter(by_row(logprobs, [row for group in groups for row in group]))
    apart = [loss(OPS, group, [next(parts) for _ in group]) for group in groups]
    together = total_loss(loss, OPS, groups, logprobs)
    assert together.keys() == apart[0].keys()
    for name, value in together.items():
        assert value.item() == pytest.approx(sum(part[name].item() for part in apart), rel=1e-5)
    [ours], [theirs] = (
        torch.autograd.grad(value, logprobs) for value in (together["loss"], sum(p["loss"] for p in apart))
    )
    torch.testing.assert_close(ours, theirs)


def test_a_subclass_with_a_call_of_its_own_is_called():
    @dataclass(frozen=True)
    class Doubled(CrossEntropy):
        def __call__(self, ops, group, logprobs):
            return {"loss": 2 * super().__call__(ops, group, logprobs)["loss"]}

    once, twice = (total_loss(loss, OPS, *pairs(4))["loss"].item() for loss in (CrossEntropy(), Doubled()))
    assert twice == pytest.approx(2 * once)


def test_masks_of_any_length_become_one_array():
    forbidden = forbidden_tokens([mask_of([1]), None, mask_of([0, 10, 40])], 11)
    assert [np.flatnonzero(~row).tolist() for row in forbidden] == [[1], list(range(11)), [0, 10]]
