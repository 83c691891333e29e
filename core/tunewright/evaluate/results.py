"""Graded episodes to the contents of eval.json."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import combinations
from statistics import fmean
from typing import Any

from tunewright.base.episodes import Episode, Example
from tunewright.evaluate.statistics import holm, mean_interval, paired_test, verdict
from tunewright.play.groups import failures
from tunewright.play.task import Task

FORMAT_VERSION = 1


def summarize_evaluation(name: str, task: Task, played: Mapping[str, Sequence[Episode]]) -> dict[str, Any]:
    """Compute each model's metrics and the paired comparisons, as eval.json holds them.

    `played` holds each model's episodes on the same examples, with the base model first.
    """
    everything = [episode for episodes in played.values() for episode in episodes]
    reported = any(e.score and task.metric in e.score.metrics for e in everything)
    metric = task.metric if reported else "reward"  # the user's own rewards need not report the task's metric
    examples = {episode.example.id: episode.example for episode in everything}
    means = {model: example_means(episodes, metric) for model, episodes in played.items()}
    comparisons = [_compare(a, means[a], b, means[b], metric, examples) for a, b in combinations(played, 2)]
    last = list(played)[-1]
    rules = {
        rule: dict(zip(examples, map(float, scores), strict=True))
        for rule, scores in (task.baselines(list(examples.values())) if metric == task.metric else {}).items()
    }
    against_rules = [_compare(rule, rules[rule], last, means[last], metric, examples) for rule in rules]
    return {
        "format_version": FORMAT_VERSION,
        "task": name,
        "metric": metric,
        "slice_metrics": [shown for shown in task.slice_metrics if shown != metric],
        "models": [
            _model(model, task, episodes, metric) | {"ci95": _interval(means[model], examples)}
            for model, episodes in played.items()
        ],
        "comparisons": _with_verdicts(comparisons),
        "baselines": [_baseline(rule, scores, metric, examples) for rule, scores in rules.items()],
        "baseline_comparisons": _with_verdicts(against_rules),
    }


def headline(episode: Episode, metric: str) -> float | None:
    if episode.score is None or episode.value is None:
        return None
    return episode.value if metric == "reward" else episode.score.metrics.get(metric)


def example_means(episodes: Sequence[Episode], metric: str) -> dict[str, float]:
    """The headline metric of each example that has a graded episode."""
    values = defaultdict(list)
    for episode in episodes:
        if (value := headline(episode, metric)) is not None:
            values[episode.example.id].append(value)
    return {example: fmean(scores) for example, scores in values.items()}


def _model(name: str, task: Task, episodes: Sequence[Episode], metric: str) -> dict[str, Any]:
    graded = [episode for episode in episodes if episode.value is not None]
    slices: dict[str, dict[str, list[Episode]]] = defaultdict(lambda: defaultdict(list))
    for episode in episodes:
        for dimension, value in episode.example.slices.items():
            slices[dimension][value].append(episode)
    labels = [pair for episode in graded if (pair := task.classify(episode))]
    return {
        "name": name,
        **_counts(task, episodes, metric),
        "episodes": len(episodes),
        "ungraded_rate": 1 - len(graded) / len(episodes),
        "truncated_rate": fmean(episode.truncated for episode in episodes),
        "errors": dict(failures(episodes).most_common(5)),
        "slices": {
            dimension: {value: _counts(task, part, metric) for value, part in sorted(parts.items())}
            for dimension, parts in slices.items()
        },
        "confusion": _confusion(labels),
    }


def _counts(task: Task, episodes: Sequence[Episode], metric: str) -> dict[str, Any]:
    """Each metric is a mean over the episodes that report it, so failure rates include ungraded ones."""
    graded = [episode for episode in episodes if episode.value is not None]
    columns = defaultdict(list)
    for episode in episodes:
        for name, value in (episode.score.metrics if episode.score else {}).items():
            if name not in (metric, "reward"):
                columns[name].append(value)
    means = example_means(episodes, metric)
    metrics = {metric: fmean(means.values())} if means else {}
    metrics |= {name: fmean(values) for name, values in columns.items()}
    if graded:
        metrics["reward"] = fmean(example_means(episodes, "reward").values())
        metrics |= _label_metrics([pair for episode in graded if (pair := task.classify(episode))])
        metrics |= task.summarize(graded)
    return {"n": len({episode.example.id for episode in episodes}), "graded": len(means), "metrics": metrics}


def _cluster(example: Example) -> str:
    return example.cluster or example.prompt_key()


def _interval(scores: Mapping[str, float], examples: Mapping[str, Example]) -> list[float] | None:
    clusters = [_cluster(examples[key]) for key in scores]
    interval = mean_interval(list(scores.values()), clusters) if scores else None
    return list(interval) if interval else None


def _confusion(labels: Sequence[tuple[str, str]]) -> dict[str, dict[str, int]]:
    """Counts by expected label, then by predicted label."""
    table: dict[str, dict[str, int]] = {}
    for (expected, predicted), count in sorted(Counter(labels).items()):
        table.setdefault(expected, {})[predicted] = count
    return table


def _label_metrics(labels: Sequence[tuple[str, str]]) -> dict[str, float]:
    if not labels:
        return {}
    due, said = Counter(pair[0] for pair in labels), Counter(pair[1] for pair in labels)
    right = Counter(expected for expected, predicted in labels if expected == predicted)
    macro_f1 = fmean(2 * right[label] / (due[label] + said[label]) for label in due)
    return {"macro_f1": macro_f1} | {f"recall_{label}": right[label] / due[label] for label in sorted(due)}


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


def _compare(
    baseline: str,
    before: Mapping[str, float],
    candidate: str,
    after: Mapping[str, float],
    metric: str,
    examples: Mapping[str, Example],
) -> dict[str, Any]:
    joint = [key for key in examples if key in before and key in after]
    pairs = [(before[key], after[key]) for key in joint]
    result: dict[str, Any] = {"baseline": baseline, "candidate": candidate, "metric": metric}
    result |= {"pairs": len(joint), "coverage": len(joint) / len(examples)}
    result |= {"delta": None, "ci95": None, "p_value": 1.0, "method": None}
    if joint:
        clusters = [_cluster(examples[key]) for key in joint]
        test = paired_test([a for a, _ in pairs], [b for _, b in pairs], clusters)
        result |= {"delta": test.delta, "ci95": list(test.ci95) if test.ci95 else None}
        result |= {"p_value": test.p_value, "method": test.method, "clusters": len(set(clusters))}
    # For scores other than 0 and 1, "only" counts who scored higher, and ties are split at zero.
    return result | {
        "both": sum(a == b > 0 for a, b in pairs),
        "only_candidate": sum(b > a for a, b in pairs),
        "only_baseline": sum(a > b for a, b in pairs),
        "neither": sum(a == b <= 0 for a, b in pairs),
    }


def _with_verdicts(comparisons: list[dict[str, Any]]) -> list[dict[str, Any]]:
    adjusted = holm([comparison["p_value"] for comparison in comparisons])
    return [
        comparison | {"p_adjusted": p, "verdict": verdict(comparison["delta"], p)}
        for comparison, p in zip(comparisons, adjusted, strict=True)
    ]
