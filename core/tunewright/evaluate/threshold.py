"""A confidence threshold with a guarantee, by Learn-then-Test (Angelopoulos et al., arXiv 2110.01052).

Thresholds are tested in a fixed order, from strict to loose, and a sequence ends at its first failure. The
order depends on the confidences alone, so the sequence as a whole is wrong no more often than one test.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

RISK = 0.05  # the chance that the bound does not hold
GRID_POINTS = 100
# Sequences start at these shares of the rows, and divide the risk. A sequence that reaches the next start
# hands its part on. The first serves a weak model, and the last one with a few confident mistakes.
STARTS = {0.1: 0.01, 0.3: 0.03, 0.7: 0.01}


class Cut(NamedTuple):
    """A threshold, with the share of the rows that it accepts and the share of those that are wrong."""

    threshold: float
    coverage: float
    error: float


def rows_needed(max_error: float, risk: float = RISK) -> int:
    """The fewest accepted rows that can show a bound, if none of them is wrong."""
    return math.ceil(math.log(risk) / math.log1p(-max_error))


def error_curve(confidences: Sequence[float], right: Sequence[bool]) -> list[Cut]:
    """The error against the coverage, from strict to loose. Rows of equal confidence go together."""
    ranked, wrong = np.array(confidences), ~np.array(right, bool)
    shares = np.arange(GRID_POINTS - 1, -1, -1) / GRID_POINTS
    thresholds = dict.fromkeys(np.quantile(ranked, shares, method="lower").tolist())
    return [Cut(t, float((ranked >= t).mean()), float(wrong[ranked >= t].mean())) for t in thresholds]


def certify(confidences: Sequence[float], right: Sequence[bool], max_error: float) -> Cut | None:
    """The loosest threshold above which the error is under `max_error` with 95% confidence, if any is."""
    from scipy.stats import binom

    curve, rows = error_curve(confidences, right), len(confidences)
    counts = np.array([round(cut.coverage * rows) for cut in curve])
    errors = np.array([round(cut.error * count) for cut, count in zip(curve, counts, strict=True)])
    risks = np.zeros(len(curve))
    for share, risk in STARTS.items():
        start = int(np.searchsorted(counts, max(share * rows, rows_needed(max_error, risk))))
        risks[min(start, len(curve) - 1)] += risk
    best, level = None, 0.0
    for cut, p_value, risk in zip(curve, binom.cdf(errors, counts, max_error), risks, strict=True):
        level += risk
        if level and p_value <= level:
            best = cut
        else:
            level = 0.0
    return best
