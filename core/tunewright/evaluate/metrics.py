"""Metrics that are not means over examples, such as macro-F1. They are plugins."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import Any, Protocol

from tunewright.base.episodes import Episode
from tunewright.play.shape import Item, Shape, Tally, count_items, f1, precision, recall
from tunewright.play.task import Task

EMPTY: tuple[Any, ...] = (None, "", [], {})  # a field with such a value earns nothing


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
        pair = _fields(task, episode)
        return None if pair is None else count_items(*pair)

    def value(self, totals: Mapping[Any, float]) -> float:
        return f1(totals)


@dataclass(frozen=True)
class ShapeMetric:
    """One of a shape's tallies."""

    shape: Shape
    tally: Tally

    def count(self, task: Task, episode: Episode) -> Mapping[Any, float] | None:
        if (target := episode.example.target) is None:
            return None
        return self.tally.count(self.shape.reply_text(episode), self.shape.target_text(target))

    def value(self, totals: Mapping[Any, float]) -> float:
        return self.tally.value(totals)


BUILT_IN: dict[str, Metric] = {
    "macro_f1": LabelMetric(),
    "balanced_accuracy": LabelMetric(recall=True),
    "field_f1": FieldF1(),
}


def with_shape_metrics(metrics: Mapping[str, Metric], task: Task) -> dict[str, Metric]:
    if (shape := task.shape) is None:
        return dict(metrics)
    return {**metrics, **{name: ShapeMetric(shape, tally) for name, tally in shape.tallies().items()}}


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


def _fields(task: Task, episode: Episode) -> tuple[Counter[Item], Counter[Item]] | None:
    if (pair := task.fields(episode)) is None:
        return None
    due, said = ({name: value for name, value in fields.items() if value not in EMPTY} for fields in pair)
    # A value need not be hashable, so an item holds only whether it is the expected one.
    return Counter((n, n in due and due[n] == v) for n, v in said.items()), Counter((n, True) for n in due)


def episode_items(task: Task, episode: Episode) -> tuple[Counter[Item], Counter[Item]] | None:
    """The labels, entities or fields that a reply has, and those that it should have."""
    shape, target = task.shape, episode.example.target
    if shape and target is not None and (due := shape.items(shape.target_text(target))) is not None:
        return shape.items(shape.reply_text(episode)) or Counter(), due
    return _fields(task, episode)


def field_table(task: Task, episodes: Iterable[Episode]) -> dict[str, dict[str, float]]:
    """For each field, label or type, how often it was expected, and its precision, recall and F1."""
    totals: dict[str, Counter[str]] = defaultdict(Counter)
    for said, due in filter(None, (episode_items(task, episode) for episode in episodes)):
        for kind, items in (("due", due), ("said", said), ("right", said & due)):
            for name, _ in items.elements():
                totals[name][kind] += 1
    return {
        name: {"n": each["due"], "precision": precision(each), "recall": recall(each), "f1": f1(each)}
        for name, each in sorted(totals.items(), key=lambda entry: -entry[1]["due"])
        if each["due"]
    }
