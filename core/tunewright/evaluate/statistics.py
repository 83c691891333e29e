"""Paired comparison of two models on the same examples."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

ALPHA = 0.05
Z = 1.959963984540054
PERMUTATIONS = 9999
RESAMPLES = 999  # for a metric that is computed anew each time
Counts = Sequence[Mapping[Any, float]]  # one for each cluster
Value = Callable[[Mapping[Any, float]], float]


@dataclass(frozen=True)
class PairedTest:
    """The result of a paired test: the mean difference, its 95% interval, the p-value and the method."""

    delta: float
    ci95: tuple[float, float] | None  # None where one cluster leaves the spread unknown
    p_value: float
    method: str


def paired_test(
    baseline: Sequence[float], candidate: Sequence[float], clusters: Sequence[Hashable] | None = None
) -> PairedTest:
    """Test the mean of candidate - baseline. Pairs with the same cluster count as one observation."""
    differences = np.asarray(candidate, float) - np.asarray(baseline, float)
    if _independent_and_binary([*baseline, *candidate], clusters):
        return _mcnemar(int((differences > 0).sum()), int((differences < 0).sum()), len(differences))
    sums, sizes = _by_cluster(differences.tolist(), clusters)
    return PairedTest(
        float(differences.mean()), _cluster_interval(sums, sizes), _sign_flip(sums), "permutation"
    )


def mean_interval(
    scores: Sequence[float], clusters: Sequence[Hashable] | None = None
) -> tuple[float, float] | None:
    """A 95% interval for one model's mean score: Wilson's where the scores are right or wrong."""
    if not _independent_and_binary(scores, clusters):
        return _cluster_interval(*_by_cluster(scores, clusters))
    from scipy.stats import binomtest

    low, high = binomtest(round(sum(scores)), len(scores)).proportion_ci(method="wilson")
    return float(low), float(high)


def paired_counts_test(baseline: Counts, candidate: Counts, value: Value) -> PairedTest:
    """Test a difference in a metric of summed counts, by swapping and by resampling whole clusters."""
    (before, after), of = _as_matrices([baseline, candidate], value)
    delta, random, size = of(after.sum(0)) - of(before.sum(0)), np.random.default_rng(0), len(before)
    moved = random.integers(0, 2, (RESAMPLES, size)) @ (after - before)
    swapped = np.array([of(after.sum(0) - part) - of(before.sum(0) + part) for part in moved])
    p_value = (int((np.abs(swapped) >= abs(delta) - 1e-12).sum()) + 1) / (RESAMPLES + 1)
    weights = _resamples(size)
    deltas = [of(b) - of(a) for a, b in zip(weights @ before, weights @ after, strict=True)]
    return PairedTest(delta, _percentiles(deltas) if size > 1 else None, p_value, "permutation")


def counts_interval(counts: Counts, value: Value) -> tuple[float, float] | None:
    """A 95% bootstrap interval for one model's metric of summed counts."""
    [matrix], of = _as_matrices([counts], value)
    return _percentiles([of(row) for row in _resamples(len(matrix)) @ matrix]) if len(matrix) > 1 else None


def _as_matrices(sides: Sequence[Counts], value: Value) -> tuple[list[NDArray[Any]], Callable[[Any], float]]:
    """Each side's counts with a row for each cluster, and the metric as a function of such a row."""
    keys = list(dict.fromkeys(key for side in sides for counts in side for key in counts))
    matrices = [np.array([[counts.get(key, 0) for key in keys] for counts in side], float) for side in sides]
    return matrices, lambda row: value(dict(zip(keys, row.tolist(), strict=True)))


def _resamples(size: int) -> NDArray[Any]:
    return np.random.default_rng(1).multinomial(size, np.full(size, 1 / size), RESAMPLES)


def _percentiles(values: Sequence[float]) -> tuple[float, float]:
    low, high = np.quantile(values, [ALPHA / 2, 1 - ALPHA / 2])
    return float(low), float(high)


def holm(p_values: Sequence[float]) -> list[float]:
    adjusted, highest = [1.0] * len(p_values), 0.0
    for rank, index in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        highest = max(highest, min(1.0, (len(p_values) - rank) * p_values[index]))
        adjusted[index] = highest
    return adjusted


def verdict(delta: float | None, adjusted_p: float) -> str:
    if not delta or adjusted_p >= ALPHA:
        return "unclear"
    return "better" if delta > 0 else "worse"


def _independent_and_binary(scores: Sequence[float], clusters: Sequence[Hashable] | None) -> bool:
    return (clusters is None or len(set(clusters)) == len(clusters)) and set(scores) <= {0, 1}


def _by_cluster(
    values: Sequence[float], clusters: Sequence[Hashable] | None
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """The sum and the size of each cluster."""
    members = defaultdict(list)
    for cluster, value in zip(range(len(values)) if clusters is None else clusters, values, strict=True):
        members[cluster].append(value)
    sums = np.array([math.fsum(part) for part in members.values()])
    return sums, np.array([len(part) for part in members.values()], float)


def _mcnemar(gained: int, lost: int, pairs: int) -> PairedTest:
    from scipy.stats import binomtest

    p_value = float(binomtest(gained, gained + lost).pvalue) if gained + lost else 1.0
    interval = (-_tango_upper(lost, gained, pairs), _tango_upper(gained, lost, pairs))
    return PairedTest((gained - lost) / pairs, interval, p_value, "mcnemar")


def _tango_upper(gained: int, lost: int, pairs: int) -> float:
    """The upper end of Tango's (1998) score interval for a difference of paired proportions."""
    from scipy.optimize import brentq

    def excess(delta: float) -> float:
        b = -gained - lost + (2 * pairs - gained + lost) * delta
        c = -lost * delta * (1 - delta)
        lost_share = (math.sqrt(max(b * b - 8 * pairs * c, 0)) - b) / (4 * pairs)
        variance = pairs * (2 * lost_share + delta * (1 - delta))
        return gained - lost - pairs * delta + Z * math.sqrt(max(variance, 0))

    if gained == pairs:
        return 1.0
    return float(brentq(excess, (gained - lost) / pairs + 1e-9, 1.0))


def _sign_flip(sums: NDArray[np.float64]) -> float:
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


def _cluster_interval(sums: NDArray[np.float64], sizes: NDArray[np.float64]) -> tuple[float, float] | None:
    """Student's interval with a cluster-robust standard error."""
    from scipy.stats import t

    count = len(sums)
    if count < 2:
        return None
    mean = sums.sum() / sizes.sum()
    error = math.sqrt(count / (count - 1) * ((sums - mean * sizes) ** 2).sum()) / sizes.sum()
    margin = t.ppf(1 - ALPHA / 2, count - 1) * error
    return float(mean - margin), float(mean + margin)
