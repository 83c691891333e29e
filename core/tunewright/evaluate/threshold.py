"""A confidence threshold with a guarantee, by Learn-then-Test (Angelopoulos et al., arXiv 2110.01052).

Thresholds are tested in a fixed order, from strict to loose, and a sequence ends at its first failure. The
order depends on the confidences alone, so the sequence as a whole is wrong no more often than one test.

The error is that of the accepted rows, repeats included. Related rows may all fail together, so each test
counts them at their effective sample size (Kish), as Korn and Graubard do for an exact binomial interval.
"""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

RISK = 0.05  # the chance that the bound does not hold
GRID_POINTS = 100
# Sequences start at these shares of the rows, and divide the risk. A sequence that reaches the next start
# hands its part on. The first serves a weak model, and the last one with a few confident mistakes.
STARTS = {0.1: 0.2, 0.3: 0.6, 0.7: 0.2}
FIRST_TRY = 0.8  # the share of the risk that a first try spends
# `Alarm` looks for errors whose odds are this many times the bound's.
ODDS_RATIOS = (1.25, 1.75, 3, 6)
EARLY_AUDITS = 1000  # it expects a change to begin at any of this many first audits about equally

Groups = Sequence[Hashable] | None  # the group of each row; with None, the rows are independent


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


def effective_rows(groups: Sequence[Hashable]) -> float:
    """How many independent rows tell as much as these, if the rows of a group stand or fall together."""
    return len(groups) ** 2 / max(1, sum(size**2 for size in Counter(groups).values()))


def certify(
    confidences: Sequence[float],
    right: Sequence[bool],
    max_error: float,
    groups: Groups = None,
    risk: float = RISK,
) -> Cut | None:
    """The loosest threshold above which the error is under `max_error`, if any is.

    `groups` names the group of each row, where some are related. The bound is false with the chance `risk`.
    """
    curve, ranked = error_curve(confidences, right), np.array(confidences)
    units = np.arange(len(ranked)) if groups is None else np.unique(np.array(groups), return_inverse=True)[1]
    sizes = [np.bincount(units[ranked >= cut.threshold]) for cut in curve]
    counts = [float(size.sum() ** 2 / (size @ size)) for size in sizes]
    risks = np.zeros(len(curve))
    for coverage, share in STARTS.items():
        needed = rows_needed(max_error, share * risk)
        starts = (at for at, cut in enumerate(curve) if cut.coverage >= coverage and counts[at] >= needed)
        risks[next(starts, -1)] += share * risk
    best, level = None, 0.0
    for cut, count, spent in zip(curve, counts, risks, strict=True):
        level += spent
        if level and _at_most(cut.error * count, count, max_error) <= level * (1 + 1e-9):
            best = cut
        else:
            level = 0.0
    return best


def refutes(right: Sequence[bool], groups: Sequence[Hashable], max_error: float) -> bool:
    """Whether these accepted rows show, with 95% confidence, that the error is above `max_error`."""
    count = effective_rows(groups)
    return bool(right) and _at_most(count * sum(right) / len(right), count, 1 - max_error) <= RISK


class Alarm:
    """A test of a bound on the error that may be looked at after every audit, for ever.

    It sums the likelihood ratios of each audit at which a rise may have begun, under a prior over those
    audits. While the bound holds, that sum is a supermartingale that starts at 1, so by Ville's inequality it
    reaches 1 / RISK with a chance of at most RISK. The prior's heavy tail keeps a late change easy to find.
    """

    def __init__(self, max_error: float) -> None:
        self.max_error = max_error
        self.audits = 0
        self.sounds = False
        self._when_right = [1 / (1 - max_error + max_error * odds) for odds in ODDS_RATIOS]
        self._when_wrong = [ratio * odds for ratio, odds in zip(self._when_right, ODDS_RATIOS, strict=True)]
        self._evidence = [0.0] * len(ODDS_RATIOS)
        self._later = 1.0  # the prior of a change that is yet to begin

    def observe(self, wrong: bool) -> None:
        """Take in one audit. Once the alarm sounds, it stays on."""
        if self.sounds:
            return
        self.audits += 1
        later = math.log(EARLY_AUDITS) / math.log(EARLY_AUDITS + self.audits)
        now, ratios = self._later - later, self._when_wrong if wrong else self._when_right
        self._evidence = [
            (so_far + now) * ratio for so_far, ratio in zip(self._evidence, ratios, strict=True)
        ]
        self._later = later
        self.sounds = sum(self._evidence) / len(ODDS_RATIOS) + later >= 1 / RISK


def risk_left(spent: Sequence[float]) -> float:
    """What earlier tries have left of the risk."""
    return max(RISK - sum(spent), 1e-12)


def next_risk(spent: Sequence[float], least: float = 0.0) -> float:
    """The risk for a try, after earlier ones on some of the same rows. All together stay within `RISK`.

    `least` is the risk below which the rows could show nothing. They get that much, if it is left.
    """
    left = risk_left(spent)
    planned = left * (1 / (len(spent) + 1) if spent else FIRST_TRY)
    return least if planned < least <= left else planned


def _at_most(events: float, count: float, chance: float) -> float:
    """The binomial distribution function, for counts that need not be whole."""
    from scipy.special import betainc

    return float(betainc(count - events, events + 1, 1 - chance)) if events < count else 1.0
