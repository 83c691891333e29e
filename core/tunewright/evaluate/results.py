"""Graded episodes to the contents of eval.json: each model's metrics, and the paired comparisons."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from statistics import fmean
from typing import Any

from tunewright.base.episodes import Episode, Example
from tunewright.base.errors import InputError, suggest
from tunewright.evaluate.conclusion import conclude
from tunewright.evaluate.metrics import BUILT_IN, Metric, added, example_counts, field_table
from tunewright.evaluate.statistics import (
    counts_interval,
    holm,
    mean_interval,
    paired_counts_test,
    paired_test,
    verdict,
)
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


@dataclass(frozen=True)
class Side:
    """One model's, rival's or rule's results, by example."""

    name: str
    means: Mapping[str, float]
    counts: Mapping[str, Mapping[Any, float]] = field(default_factory=dict)  # for a headline like macro-F1
    episodes: Sequence[Episode] = ()


@dataclass(frozen=True)
class Scorer:
    task: Task
    examples: Mapping[str, Example]
    metric: str
    example_metric: str
    metrics: Mapping[str, Metric]

    @property
    def counted(self) -> Metric | None:
        return self.metrics[self.metric] if self.metric != self.example_metric else None

    def side(self, name: str, episodes: Sequence[Episode]) -> Side:
        means = example_means(episodes, self.example_metric)
        if self.counted is None:
            return Side(name, means, episodes=episodes)
        counts = example_counts(self.counted, self.task, episodes)
        return Side(name, {key: means[key] for key in counts if key in means}, counts, episodes)

    def entry(self, side: Side) -> dict[str, Any]:
        slices: dict[str, dict[str, list[Episode]]] = defaultdict(lambda: defaultdict(list))
        for episode in side.episodes:
            for dimension, value in episode.example.slices.items():
                slices[dimension][value].append(episode)
        interval = None
        if side.means and self.counted:
            interval = counts_interval(self._by_cluster(side, side.means), self.counted.value)
        elif side.means:
            interval = mean_interval(list(side.means.values()), self._clusters(side.means))
        return {
            "name": side.name,
            **self.figures(side.episodes),
            "ci95": list(interval) if interval else None,
            "slices": {
                dimension: {value: self.figures(part) for value, part in sorted(parts.items())}
                for dimension, parts in slices.items()
            },
        }

    def figures(self, episodes: Sequence[Episode]) -> dict[str, Any]:
        """Each metric is a mean over the episodes that report it, so failure rates include ungraded ones."""
        task, metric = self.task, self.example_metric
        graded = [episode for episode in episodes if episode.value is not None]
        columns = defaultdict(list)
        for episode in episodes:
            for name, value in (episode.score.metrics if episode.score else {}).items():
                if name not in (metric, "reward"):
                    columns[name].append(value)
        means = example_means(episodes, metric)
        figures = {metric: fmean(means.values())} if means else {}
        figures |= {name: fmean(values) for name, values in columns.items()}
        if graded:
            figures["reward"] = fmean(example_means(episodes, "reward").values())
            for name, counted in self.metrics.items():
                if name != metric and (counts := example_counts(counted, task, graded)):
                    figures[name] = counted.value(added(counts.values()))
            for label, row in confusion(task, graded).items():
                figures[f"recall_{label}"] = row.get(label, 0) / sum(row.values())
            figures |= task.summarize(graded)
        return {
            "n": len({episode.example.id for episode in episodes}),
            "graded": len(means),
            "metrics": figures,
        }

    def compare(self, baseline: Side, candidate: Side) -> dict[str, Any]:
        joint = [key for key in self.examples if key in baseline.means and key in candidate.means]
        pairs = [(baseline.means[key], candidate.means[key]) for key in joint]
        result: dict[str, Any] = {
            "baseline": baseline.name,
            "candidate": candidate.name,
            "metric": self.metric,
        }
        result |= {"pairs": len(joint), "coverage": len(joint) / len(self.examples)}
        result |= {"delta": None, "ci95": None, "p_value": 1.0, "method": None}
        if joint:
            clusters = self._clusters(joint)
            if self.counted:
                before, after = (self._by_cluster(side, joint) for side in (baseline, candidate))
                test = paired_counts_test(before, after, self.counted.value)
            else:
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

    def _clusters(self, keys: Iterable[str]) -> list[str]:
        return [self.examples[key].cluster or self.examples[key].prompt_key() for key in keys]

    def _by_cluster(self, side: Side, keys: Collection[str]) -> list[Counter[Any]]:
        clusters: dict[str, Counter[Any]] = defaultdict(Counter)
        for key, cluster in zip(keys, self._clusters(keys), strict=True):
            clusters[cluster].update(side.counts[key])
        return list(clusters.values())


def confusion(task: Task, graded: Sequence[Episode]) -> dict[str, dict[str, int]]:
    """Counts by expected label, then by predicted label."""
    table: dict[str, dict[str, int]] = {}
    for (expected, predicted), count in sorted(Counter(filter(None, map(task.classify, graded))).items()):
        table.setdefault(expected, {})[predicted] = count
    return table
