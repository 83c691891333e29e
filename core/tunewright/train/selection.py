"""Which validated step a stage keeps, and when its training has diverged or done only harm.

A validation holds its mean `reward` or `loss`, and under `rows` each row's score and, without rewards, its
loss. Rows are paired, so that a difference counts only if it is both large and beyond their noise.
"""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from tunewright.base.arrays import Floats

Line = Mapping[str, Any]
STEPS_COMPARED = 5  # training steps on each side of a collapse


class Margin(NamedTuple):
    """How far apart two validations must be."""

    score: float  # as a share of the scores' size
    loss_ratio: float
    loss: float  # on top of that ratio
    confidence: float


CLEAR = Margin(0.03, 1.25, 0.1, 0.99)
COLLAPSE = Margin(0.2, 1.5, 2.0, 0.95)  # fewer rows will do, as the training steps must agree


def best_step(validations: Sequence[Line], allow_for_noise: bool = True) -> int | None:
    """The latest step that no earlier one clearly beats or, with no allowance, the best. None for none."""
    if not validations:
        return None
    if not allow_for_noise:
        return int(max(reversed(validations), key=_merit)["step"])
    kept = by_merit = by_score = validations[0]
    for line in validations[1:]:
        if not (line.get("collapsed") or beats(by_merit, line) or beats(by_score, line)):
            kept = line
        by_merit, by_score = max(line, by_merit, key=_merit), max(line, by_score, key=_mean_score)
    return int(kept["step"])


def beats(one: Line, other: Line, margin: Margin = CLEAR) -> bool:
    """Whether the first validation is better than the second, by the margin and beyond noise.

    Scores come first: the loss also rises while a model only grows surer of its answers, right and wrong.
    """
    gaps = _scores(one) - _scores(other)
    if abs(gap := np.nanmean(gaps)) > margin.score * _size(one, other) and _is_beyond_noise(gaps, margin):
        return bool(gap > 0)
    if "reward" in one or "rows" not in one:
        return False
    is_large = other["loss"] > margin.loss_ratio * abs(one["loss"]) + margin.loss
    return is_large and _is_beyond_noise(np.subtract(other["rows"]["loss"], one["rows"]["loss"]), margin)


def has_gained(validations: Sequence[Line]) -> bool:
    """Whether any validation lies above the first. Here a gain gets the benefit of the doubt."""
    start, *later = validations
    return any(_mean_score(line) - _mean_score(start) > CLEAR.score * _size(start, line) for line in later)


def has_collapsed(kept: Line, latest: Line, history: Sequence[Line]) -> bool:
    """Whether the validation fell far below the kept one, and the training steps' own figures fell too.

    A fall in validation alone is overfitting, or the swing of a greedy reply. A lower rate mends neither.
    """
    before = history[max(kept["step"] + 1 - STEPS_COMPARED, 0) : kept["step"] + 1]
    after = history[kept["step"] + 1 :][-STEPS_COMPARED:]
    if not (after and beats(kept, latest, COLLAPSE)):
        return False
    return fmean(map(_merit, before)) - fmean(map(_merit, after)) > abs(_merit(kept) - _merit(latest)) / 2


def _merit(line: Line) -> float:
    return float(line["reward"] if "reward" in line else -line["loss"])


def _scores(line: Line) -> Floats:
    """An ungraded row is NaN. A method that reports no rows is taken at its word, as if two rows agreed."""
    return np.array(line["rows"]["score"] if "rows" in line else [_merit(line)] * 2, np.float32)


def _mean_score(line: Line) -> float:
    return float(np.nanmean(_scores(line)))


def _size(*lines: Line) -> float:
    """Rewards have a scale of their own. Other scores count mistakes, of which one is never small."""
    sizes = [float(np.sqrt(np.nanmean(_scores(line) ** 2))) for line in lines]
    return max(*sizes, float("reward" not in lines[0]))


def _is_beyond_noise(gaps: Floats, margin: Margin) -> bool:
    from scipy.special import stdtrit

    if (count := len(gaps := gaps[~np.isnan(gaps)])) < 2:
        return False
    error = gaps.std(ddof=1) / np.sqrt(count)
    return bool(abs(gaps.mean()) > stdtrit(count - 1, margin.confidence) * error)
