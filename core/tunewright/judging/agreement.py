"""How far a judge agrees with scores that are already known."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

PASS_MARK = 0.5


def agreement(known: Sequence[float], judged: Sequence[float]) -> dict[str, Any] | None:
    """Rank correlation, AUC, accuracy and mean error of the `judged` scores against the `known` ones.

    A figure is None where it is undefined, as a correlation is when one side is constant.
    """
    if not known:
        return None
    from scipy import stats

    pairs = list(zip(known, judged, strict=True))
    result: dict[str, Any] = {"n": len(pairs)}
    result |= dict.fromkeys(["spearman", "p_value", "auc", "accuracy", "majority", "mean_error"])
    if len(pairs) > 2 and len(set(known)) > 1 and len(set(judged)) > 1:
        correlation = stats.spearmanr(known, judged)
        result |= {"spearman": float(correlation.statistic), "p_value": float(correlation.pvalue)}
    if len(set(known)) == 2:
        good, bad = ([score for k, score in pairs if k == side] for side in (max(known), min(known)))
        result["auc"] = float(stats.mannwhitneyu(good, bad).statistic) / (len(good) * len(bad))
    if min(known) >= 0 and max(known) <= 1:
        passing = fmean(k >= PASS_MARK for k in known)
        result["accuracy"] = fmean((k >= PASS_MARK) == (score >= PASS_MARK) for k, score in pairs)
        result["majority"] = max(passing, 1 - passing)
        result["mean_error"] = fmean(abs(k - score) for k, score in pairs)
    return result
