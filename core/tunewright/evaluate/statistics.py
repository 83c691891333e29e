"""Paired comparison of two models on the same examples."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

ALPHA = 0.05
Z = 1.959963984540054
PERMUTATIONS = 9999
RESAMPLES = 999  # for a metric that is computed anew each time
Array = NDArray[np.float64]
Interval = tuple[float, float]
Counts = Sequence[Mapping[Any, float]]  # one for each cluster
Value = Callable[[Mapping[Any, float]], float]


@dataclass(frozen=True)
class PairedTest:
    """The result of a paired test: the mean difference, its 95% interval, the p-value and the method."""

    delta: float
    ci95: Interval | None  # None where one cluster leaves the spread unknown
    p_value: float
    method: str


def paired_test(
    baseline: Sequence[float], candidate: Sequence[float], clusters: Sequence[Hashable] | None = None
) -> PairedTest:
    """Test the mean of candidate - baseline. Pairs with the same cluster count as one observation."""
    from scipy.stats import binomtest

    differences, scores = np.subtract(candidate, baseline, dtype=float), np.r_[baseline, candidate]
    sums, sizes = _by_cluster(differences, clusters)
    delta, gained, lost = float(differences.mean()), sums[sums > 0].sum(), -sums[sums < 0].sum()
    count, rows = _effective_count(sizes), len(differences)
    if _are_binary(scores):
        wins, losses = gained * count / rows, lost * count / rows
        least = -_tango_upper(losses, wins, count), _tango_upper(wins, losses, count)
        if len(sums) == rows:
            p_value = binomtest(round(gained), round(gained + lost)).pvalue if gained + lost else 1.0
            return PairedTest(delta, least, float(p_value), "mcnemar")
    else:
        least = _least_interval(delta, scores, count)
    return PairedTest(delta, _wider(_cluster_interval(sums, sizes), least), _sign_flip(sums), "permutation")


def mean_interval(scores: Sequence[float], clusters: Sequence[Hashable] | None = None) -> Interval | None:
    """A 95% interval for one model's mean score: Wilson's where the scores are right or wrong."""
    values = np.asarray(scores, float)
    sums, sizes = _by_cluster(values, clusters)
    mean, count = float(values.mean()), _effective_count(sizes)
    least = _wilson(mean, count) if _are_binary(values) else _least_interval(mean, values, count)
    if _are_binary(values) and len(sums) == len(values):
        return least
    return _within_shares(_wider(_cluster_interval(sums, sizes), least), values)


def paired_counts_test(baseline: Counts, candidate: Counts, value: Value, sizes: Sequence[int]) -> PairedTest:
    """Test a difference in a metric of summed counts, by swapping and by resampling whole clusters."""
    (before, after), of = _as_matrices([baseline, candidate], value)
    scores = np.array([of(before.sum(0)), of(after.sum(0))])
    delta, random = float(scores[1] - scores[0]), np.random.default_rng(0)
    moved = random.integers(0, 2, (RESAMPLES, len(sizes))) @ (after - before)
    swapped = np.array([of(after.sum(0) - part) - of(before.sum(0) + part) for part in moved])
    p_value = (int((np.abs(swapped) >= abs(delta) - 1e-12).sum()) + 1) / (RESAMPLES + 1)
    weights = _resamples(len(sizes))
    deltas = [of(b) - of(a) for a, b in zip(weights @ before, weights @ after, strict=True)]
    return PairedTest(delta, _bootstrap_interval(delta, deltas, scores, sizes), p_value, "permutation")


def counts_interval(counts: Counts, value: Value, sizes: Sequence[int]) -> Interval | None:
    """A 95% bootstrap interval for one model's metric of summed counts. `sizes` are the clusters' rows."""
    [matrix], of = _as_matrices([counts], value)
    score, resampled = of(matrix.sum(0)), [of(row) for row in _resamples(len(matrix)) @ matrix]
    return _within_shares(
        _bootstrap_interval(score, resampled, np.array([score]), sizes), np.array([score, *resampled])
    )


def _as_matrices(sides: Sequence[Counts], value: Value) -> tuple[list[NDArray[Any]], Callable[[Any], float]]:
    """Each side's counts with a row for each cluster, and the metric as a function of such a row."""
    keys = list(dict.fromkeys(key for side in sides for counts in side for key in counts))
    matrices = [np.array([[counts.get(key, 0) for key in keys] for counts in side], float) for side in sides]
    return matrices, lambda row: value(dict(zip(keys, row.tolist(), strict=True)))


def _resamples(size: int) -> NDArray[Any]:
    return np.random.default_rng(1).multinomial(size, np.full(size, 1 / size), RESAMPLES)


def _bootstrap_interval(
    estimate: float, resampled: Sequence[float], scores: Array, sizes: Sequence[int]
) -> Interval | None:
    """The percentiles, stretched to Student's width, since a bootstrap of few clusters is too narrow."""
    if len(sizes) < 2:
        return None
    count = _effective_count(np.array(sizes, float))
    stretch = _student(count) / Z * math.sqrt(len(sizes) / (len(sizes) - 1))
    low, high = estimate + stretch * (np.quantile(resampled, [ALPHA / 2, 1 - ALPHA / 2]) - estimate)
    return _wider((float(low), float(high)), _least_interval(estimate, scores, count))


def holm(p_values: Sequence[float]) -> list[float]:
    adjusted, highest = [1.0] * len(p_values), 0.0
    for rank, index in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        highest = max(highest, min(1.0, (len(p_values) - rank) * p_values[index]))
        adjusted[index] = highest
    return adjusted


def verdict(gain: float | None, adjusted_p: float) -> str:
    if not gain or adjusted_p >= ALPHA:
        return "unclear"
    return "better" if gain > 0 else "worse"


def _are_binary(scores: Array) -> bool:
    return bool(((scores == 0) | (scores == 1)).all())


def _are_shares(scores: Array) -> bool:
    return bool(scores.min() >= 0 and scores.max() <= 1)


def _by_cluster(values: Array, clusters: Sequence[Hashable] | None) -> tuple[Array, Array]:
    """The sum and the size of each cluster."""
    numbers: dict[Hashable, int] = {}
    names = range(len(values)) if clusters is None else clusters
    places = [numbers.setdefault(name, len(numbers)) for name in names]
    return np.bincount(places, values).astype(float), np.bincount(places).astype(float)


def _effective_count(sizes: Array) -> float:
    """How many clusters of one size these are worth (Kish). One that holds most rows counts for little."""
    return float(sizes.sum() ** 2 / (sizes**2).sum())


def _least_interval(estimate: float, scores: Array, count: float) -> Interval:
    """Room for an outcome so rare that none of `count` clusters shows it, as in Wilson's interval.

    Without it, a few rows on which two models agree would prove them equal. Scores without bounds or ties
    show their spread themselves.
    """
    discrete = _are_shares(scores) or len(np.unique(scores)) < len(scores)
    margin = discrete * max(1.0, float(np.ptp(scores))) * Z**2 / (count + Z**2)
    return estimate - margin, estimate + margin


def _wider(interval: Interval | None, other: Interval) -> Interval | None:
    return interval and (min(interval[0], other[0]), max(interval[1], other[1]))


def _within_shares(interval: Interval | None, scores: Array) -> Interval | None:
    return (max(interval[0], 0.0), min(interval[1], 1.0)) if interval and _are_shares(scores) else interval


def _wilson(share: float, count: float) -> Interval:
    centre, margin = count * share + Z**2 / 2, Z * math.sqrt(count * share * (1 - share) + Z**2 / 4)
    return max((centre - margin) / (count + Z**2), 0.0), min((centre + margin) / (count + Z**2), 1.0)


def _tango_upper(gained: float, lost: float, pairs: float) -> float:
    """The upper end of Tango's (1998) score interval for a difference of paired proportions."""
    from scipy.optimize import brentq

    def excess(delta: float) -> float:
        b = -gained - lost + (2 * pairs - gained + lost) * delta
        c = -lost * delta * (1 - delta)
        lost_share = (math.sqrt(max(b * b - 8 * pairs * c, 0)) - b) / (4 * pairs)
        variance = pairs * (2 * lost_share + delta * (1 - delta))
        return gained - lost - pairs * delta + Z * math.sqrt(max(variance, 0))

    if gained > pairs * (1 - 1e-8):
        return 1.0
    return float(brentq(excess, (gained - lost) / pairs + 1e-9, 1.0))


def _sign_flip(sums: Array) -> float:
    """How often swapping the two models, cluster by cluster, gives a difference this large."""
    sums = sums[np.abs(sums) > 1e-12]
    observed = abs(sums.sum()) * (1 - 1e-9)
    if 2 ** len(sums) <= PERMUTATIONS + 1:
        flips = (np.arange(2 ** len(sums))[:, None] >> np.arange(len(sums))) & 1
        return float((np.abs((2 * flips - 1) @ sums) >= observed).mean())
    random, extreme = np.random.default_rng(0), 0
    for _ in range(PERMUTATIONS // 101):
        signs = 2.0 * random.integers(0, 2, (101, len(sums)), dtype=np.int8) - 1
        extreme += int((np.abs(signs @ sums) >= observed).sum())
    return (extreme + 1) / (PERMUTATIONS + 1)


def _cluster_interval(sums: Array, sizes: Array) -> Interval | None:
    """Student's interval with a cluster-robust standard error."""
    if (count := len(sums)) < 2:
        return None
    mean = sums.sum() / sizes.sum()
    error = math.sqrt(count / (count - 1) * ((sums - mean * sizes) ** 2).sum()) / sizes.sum()
    margin = _student(_effective_count(sizes)) * error
    return float(mean - margin), float(mean + margin)


def _student(count: float) -> float:
    from scipy.special import stdtrit

    return float(stdtrit(max(count - 1, 1), 1 - ALPHA / 2))
