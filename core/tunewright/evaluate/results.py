"""Graded episodes to the contents of eval.json."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import combinations
from statistics import fmean
from typing import Any

from tunewright.base.episodes import Episode, Example
from tunewright.base.errors import InputError, suggest
from tunewright.evaluate.conclusion import conclude
from tunewright.evaluate.metrics import BUILT_IN, Metric, example_counts, field_table
from tunewright.evaluate.scoring import Scorer, Side, confusion
from tunewright.evaluate.statistics import holm, verdict
from tunewright.play.groups import failures
from tunewright.play.task import Task

FORMAT_VERSION = 1
Played = Mapping[str, Sequence[Episode]]  # by the name of the model or rival


def summarize_evaluation(
    name: str,
    task: Task,
    played: Played,
    *,
    rivals: Played | None = None,
    failed_rivals: Mapping[str, str] | None = None,
    metric: str | None = None,
    metrics: Mapping[str, Metric] = BUILT_IN,
) -> dict[str, Any]:
    """Compute each model's metrics, the paired comparisons and the conclusion, as eval.json holds them.

    `played` holds each model's episodes on the same examples, with the base model first, and `rivals` those
    of the rivals. `metric` is the headline: one of `metrics`, or one that the rewards report.
    """
    everything = [episode for episodes in played.values() for episode in episodes]
    examples = {episode.example.id: episode.example for episode in everything}
    scorer = Scorer(task, examples, *choose_headline(task, everything, metric, metrics), metrics)
    models = {model: scorer.side(model, episodes) for model, episodes in played.items()}
    others = {rival: scorer.side(rival, episodes) for rival, episodes in (rivals or {}).items()}
    others = {rival: side for rival, side in others.items() if side.means}
    rules = [
        Side(rule, dict(zip(examples, map(float, scores), strict=True)))
        for rule, scores in (
            task.baselines(list(examples.values())) if scorer.metric == task.metric else {}
        ).items()
    ]
    last = models[list(played)[-1]]
    result = {
        "format_version": FORMAT_VERSION,
        "task": name,
        "metric": scorer.metric,
        "example_metric": scorer.example_metric,
        "slice_metrics": [shown for shown in task.slice_metrics if shown != scorer.metric],
        "models": [scorer.entry(side) | _details(task, side.episodes) for side in models.values()],
        "comparisons": _with_verdicts([scorer.compare(a, b) for a, b in combinations(models.values(), 2)]),
        "baselines": [
            *(_baseline(rule.name, rule.means, scorer.metric, examples) for rule in rules),
            *(scorer.entry(side) | {"learned": True} for side in others.values()),
        ],
        "baseline_comparisons": _with_verdicts(
            [scorer.compare(side, last) for side in [*rules, *others.values()]]
        ),
        "failed_rivals": dict(failed_rivals or {}),
    }
    return result | {"conclusion": conclude(result)}


def choose_headline(
    task: Task, episodes: Sequence[Episode], asked: str | None, metrics: Mapping[str, Metric]
) -> tuple[str, str]:
    """The headline metric, and the one that scores a single example. They differ for one like macro-F1."""
    reported = {"reward", *(name for episode in episodes if episode.score for name in episode.score.metrics)}
    own = (
        task.metric if task.metric in reported else "reward"
    )  # the user's rewards need not report the task's
    counted = {name for name, metric in metrics.items() if example_counts(metric, task, episodes[:100])}
    if asked is None or all(episode.value is None for episode in episodes):
        return own, own
    if asked not in reported | counted:
        raise InputError(f"This evaluation has no metric '{asked}'. {suggest(asked, reported | counted)}")
    return asked, own if asked in counted else asked


def _details(task: Task, episodes: Sequence[Episode]) -> dict[str, Any]:
    graded = [episode for episode in episodes if episode.value is not None]
    return {
        "episodes": len(episodes),
        "ungraded_rate": 1 - len(graded) / len(episodes),
        "truncated_rate": fmean(episode.truncated for episode in episodes),
        "errors": dict(failures(episodes).most_common(5)),
        "confusion": confusion(task, graded),
        "fields": field_table(task, graded),
    }


def _baseline(
    name: str, scores: Mapping[str, float], metric: str, examples: Mapping[str, Example]
) -> dict[str, Any]:
    slices: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for key, score in scores.items():
        for dimension, value in examples[key].slices.items():
            slices[dimension][value].append(score)

    def counts(values: Sequence[float]) -> dict[str, Any]:
        return {"n": len(values), "metrics": {metric: fmean(values)}}

    by_slice = {
        name: {v: counts(part) for v, part in sorted(parts.items())} for name, parts in slices.items()
    }
    return {"name": name, **counts(list(scores.values())), "slices": by_slice}


def _with_verdicts(comparisons: list[dict[str, Any]]) -> list[dict[str, Any]]:
    adjusted = holm([comparison["p_value"] for comparison in comparisons])
    return [
        comparison | {"p_adjusted": p, "verdict": verdict(comparison["delta"], p)}
        for comparison, p in zip(comparisons, adjusted, strict=True)
    ]
