"""One model's metrics, and the paired comparison of two."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from tunewright.base.episodes import Episode, Example
from tunewright.evaluate.metrics import Metric, added, example_counts
from tunewright.evaluate.statistics import counts_interval, mean_interval, paired_counts_test, paired_test
from tunewright.play.task import Task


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
