"""Paired comparison of two models on the same examples."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

ALPHA = 0.05
Z = 1.959963984540054
PERMUTATIONS = 9999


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
