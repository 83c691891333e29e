"""Metrics that are not means over examples, such as macro-F1. They are plugins."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import Any, Protocol

from tunewright.base.episodes import Episode
from tunewright.play.task import Task


class Metric(Protocol):
    """A figure that follows from counts, which add up over episodes. That lets it be tested pair by pair."""

    def count(self, task: Task, episode: Episode) -> Mapping[Any, float] | None:
        """What one graded episode adds to the totals, or None if the metric does not apply to it."""

    def value(self, totals: Mapping[Any, float]) -> float:
        """The figure for some episodes' totals. Higher is better, unless the task says otherwise."""


@dataclass(frozen=True)
class LabelMetric:
    """The mean over the expected labels of F1, or of recall."""

    recall: bool = False

    def count(self, task: Task, episode: Episode) -> Mapping[Any, float] | None:
        if (pair := task.classify(episode)) is None:
            return None
        expected, predicted = pair
        return {
            ("expected", expected): 1,
            ("predicted", predicted): 1,
            ("right", expected): expected == predicted,
        }

    def value(self, totals: Mapping[Any, float]) -> float:
        expected = {label: count for (kind, label), count in totals.items() if kind == "expected" and count}
        return fmean(
            totals["right", label] / (n if self.recall else (n + totals.get(("predicted", label), 0)) / 2)
            for label, n in expected.items()
        )


class FieldF1:
    """F1 over all fields of all replies. A field is right when its value equals the expected one."""

    def count(self, task: Task, episode: Episode) -> Mapping[Any, float] | None:
        if (pair := task.fields(episode)) is None:
            return None
        expected, predicted = pair
        right = sum(name in predicted and predicted[name] == value for name, value in expected.items())
        return {"right": right, "fields": len(expected) + len(predicted)}

    def value(self, totals: Mapping[Any, float]) -> float:
        return 2 * totals["right"] / totals["fields"] if totals["fields"] else 1.0


BUILT_IN: dict[str, Metric] = {
    "macro_f1": LabelMetric(),
    "balanced_accuracy": LabelMetric(recall=True),
    "field_f1": FieldF1(),
}


def example_counts(metric: Metric, task: Task, episodes: Iterable[Episode]) -> dict[str, Counter[Any]]:
    """The metric's counts for each example that it applies to."""
    counts: dict[str, Counter[Any]] = defaultdict(Counter)
    for episode in episodes:
        if episode.value is not None and (counted := metric.count(task, episode)) is not None:
            counts[episode.example.id].update(counted)
    return dict(counts)


def added(counts: Iterable[Mapping[Any, float]]) -> Counter[Any]:
    totals: Counter[Any] = Counter()
    for counted in counts:
        totals.update(counted)
    return totals


def field_table(task: Task, episodes: Iterable[Episode]) -> dict[str, dict[str, float]]:
    """For each field, how often it was expected, and its precision, recall and F1."""
    support, given, right = Counter[str](), Counter[str](), Counter[str]()
    for expected, predicted in filter(None, map(task.fields, episodes)):
        support.update(expected.keys())
        given.update(predicted.keys())
        right.update(
            name for name, value in expected.items() if name in predicted and predicted[name] == value
        )
    return {
        name: {
            "n": count,
            "precision": right[name] / given[name] if given[name] else 0.0,
            "recall": right[name] / count,
            "f1": 2 * right[name] / (count + given[name]),
        }
        for name, count in support.most_common()
    }
