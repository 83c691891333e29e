"""Graded episodes to the contents of eval.json: each model's metrics, and the paired comparisons."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import combinations
from statistics import fmean
from typing import Any

from tunewright.base.episodes import Episode, Example, Score
from tunewright.base.errors import InputError, suggest
from tunewright.base.related import group_rows
from tunewright.evaluate.conclusion import conclude
from tunewright.evaluate.metrics import (
    BUILT_IN,
    Metric,
    added,
    example_counts,
    field_table,
    with_shape_metrics,
)
from tunewright.evaluate.statistics import (
    PairedTest,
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
    earlier_stages: Collection[str] = (),
    withheld: Sequence[str] = (),
    metric: str | None = None,
    metrics: Mapping[str, Metric] = BUILT_IN,
) -> dict[str, Any]:
    """Compute each model's metrics, the paired comparisons and the conclusion, as eval.json holds them.

    `played` holds each model's episodes on the same examples, with the base model first, and `rivals` those
    of the rivals. The last model must also beat the other models, but for its own `earlier_stages`.
    `withheld` gives reasons why no verdict holds. `metric` is the headline: one of `metrics`, or one that
    the rewards report.
    """
    metrics = with_shape_metrics(metrics, task)
    everything = [episode for episodes in played.values() for episode in episodes]
    examples = {episode.example.id: episode.example for episode in everything}
    groups = dict(zip(examples, group_rows(list(examples.values())), strict=True))
    scorer = Scorer(task, examples, groups, *choose_headline(task, everything, metric, metrics), metrics)
    models = [scorer.scores(model, episodes) for model, episodes in played.items()]
    learned = [scorer.scores(rival, episodes) for rival, episodes in (rivals or {}).items()]
    rules = task.baselines(list(examples.values())) if scorer.metric == task.metric else {}
    baselines = [Scores(rule, dict(zip(examples, map(float, rules[rule]), strict=True))) for rule in rules]
    baselines += [rival for rival in learned if rival.means]
    last, worst = models[-1], scorer.worst([*models, *baselines])
    unfair = list(filter(None, [*withheld, task.unfairness(played)]))

    def compare(pairs: Iterable[tuple[Scores, Scores]]) -> list[dict[str, Any]]:
        found = [scorer.compare(baseline, candidate, worst) for baseline, candidate in pairs]
        for each, p_value in zip(found, holm([each["p_value"] for each in found]), strict=True):
            gain = None if unfair or each["delta"] is None else scorer.sign * each["delta"]
            each |= {"p_adjusted": p_value, "verdict": verdict(gain, p_value)}
        return found

    result = {
        "format_version": FORMAT_VERSION,
        "task": name,
        "shape": task.shape and task.shape.name,
        "item_name": task.shape.item_name if task.shape else "field",
        "metric": scorer.metric,
        "lower_is_better": scorer.sign < 0,
        "example_metric": scorer.example_metric,
        "slice_metrics": [shown for shown in task.slice_metrics if shown != scorer.metric],
        "models": [
            scorer.entry(model)
            | _details(task, model.episodes)
            | {"rival": model is not last and model.name not in earlier_stages}
            | {"worst_case": scorer.value(scorer.worst_case(model, worst))}
            for model in models
        ],
        "comparisons": compare(combinations(models, 2)),
        "baselines": [scorer.entry(rival) | {"learned": bool(rival.episodes)} for rival in baselines],
        "baseline_comparisons": compare((rival, last) for rival in baselines),
        "failed_rivals": dict(failed_rivals or {}),
        "withheld": unfair,
    }
    return result | {"conclusion": conclude(result)}


def choose_headline(
    task: Task, episodes: Sequence[Episode], asked: str | None, metrics: Mapping[str, Metric]
) -> tuple[str, str]:
    """The headline metric, and the one that scores a single example. They differ for one like macro-F1."""
    reported = {"reward", *(name for episode in episodes if episode.score for name in episode.score.metrics)}
    # The user's rewards need not report the task's metric.
    own = task.metric if task.metric in reported else "reward"
    counted = {name for name, metric in metrics.items() if example_counts(metric, task, episodes[:100])}
    asked = asked or (task.metric if task.metric in counted else None)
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


def direction(task: Task, metric: str) -> int:
    """1 where a higher value of the metric is better, and -1 where a lower one is."""
    return -1 if metric in task.lower_is_better else 1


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
class Scores:
    """One model's, rival's or rule's results, by example."""

    name: str
    means: Mapping[str, float]
    counts: Mapping[str, Mapping[Any, float]] = field(default_factory=dict)  # for a headline like macro-F1
    episodes: Sequence[Episode] = ()  # a rule has none


@dataclass(frozen=True)
class Scorer:
    task: Task
    examples: Mapping[str, Example]
    groups: Mapping[str, str]  # of related rows, by example
    metric: str
    example_metric: str
    metrics: Mapping[str, Metric]

    @property
    def counted(self) -> Metric | None:
        return self.metrics[self.metric] if self.metric != self.example_metric else None

    @property
    def sign(self) -> int:
        return direction(self.task, self.metric)

    def scores(self, name: str, episodes: Sequence[Episode]) -> Scores:
        means = example_means(episodes, self.example_metric)
        if self.counted is None:
            return Scores(name, means, episodes=episodes)
        counts = example_counts(self.counted, self.task, episodes)
        return Scores(name, {key: means[key] for key in counts if key in means}, counts, episodes)

    def value(self, scores: Scores) -> float | None:
        """The headline metric."""
        if not scores.means:
            return None
        if self.counted:
            return self.counted.value(added(scores.counts.values()))
        return fmean(scores.means.values())

    def worst(self, everyone: Iterable[Scores]) -> float:
        """The worst score of an example: 0 or 1 for shares, and otherwise the worst that anyone got."""
        values = [value for scores in everyone for value in scores.means.values()]
        values += [0.0, 1.0] if all(0 <= value <= 1 for value in values) else []
        return min(values) if direction(self.task, self.example_metric) > 0 else max(values)

    def worst_case(self, scores: Scores, worst: float) -> Scores:
        """The scores, had each ungraded episode been an empty reply with the worst score."""
        if all(episode.value is not None for episode in scores.episodes):
            return scores
        failed, empty = Score(worst, {self.example_metric: worst}), {"role": "assistant", "content": ""}
        episodes = [
            replace(e, messages=[*e.example.messages, empty], score=failed) if e.value is None else e
            for e in scores.episodes
        ]
        return self.scores(scores.name, episodes)

    def entry(self, scores: Scores) -> dict[str, Any]:
        slices: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
        for key, example in self.examples.items():
            for dimension, value in example.slices.items():
                slices[dimension][value].add(key)

        def figures(keys: Collection[str]) -> dict[str, Any]:
            if scores.episodes:
                return self.figures([episode for episode in scores.episodes if episode.example.id in keys])
            return {"n": len(keys), "metrics": {self.metric: fmean(scores.means[key] for key in keys)}}

        interval, groups = None, [self.groups[key] for key in scores.means]
        if scores.means and self.counted:
            sizes = list(Counter(groups).values())
            interval = counts_interval(self._by_group(scores, scores.means), self.counted.value, sizes)
        elif scores.means:
            interval = mean_interval(list(scores.means.values()), groups)
        return {
            "name": scores.name,
            **figures(self.examples),
            "ci95": interval and list(interval),
            "slices": {
                dimension: {value: figures(keys) for value, keys in sorted(parts.items())}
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

    def compare(self, baseline: Scores, candidate: Scores, worst: float) -> dict[str, Any]:
        """The difference is that on the examples graded for both.

        So that an ungraded episode never helps the candidate, its interval and the p-value of a gain also
        allow for the worst case.
        """
        joint = [key for key in candidate.means if key in baseline.means]
        pairs = [(baseline.means[key], candidate.means[key]) for key in joint]
        result = {"baseline": baseline.name, "candidate": candidate.name, "metric": self.metric}
        figures: dict[str, Any] = {"delta": None, "ci95": None, "p_value": 1.0, "method": None}
        if joint:
            test = self._test(baseline, candidate)
            lowered = self.worst_case(candidate, worst)
            bound = test if lowered is candidate else self._test(baseline, lowered)
            figures = asdict(test) | {"clusters": len({self.groups[key] for key in joint})}
            ends = [*test.ci95, *bound.ci95] if test.ci95 and bound.ci95 else []
            figures["ci95"] = [min(ends), max(ends)] if ends else None
            if self.sign * test.delta > 0:
                figures["p_value"] = max(test.p_value, bound.p_value) if self.sign * bound.delta > 0 else 1.0
        # For scores other than 0 and 1, "only" counts who did better, and ties are split at zero.
        sign = direction(self.task, self.example_metric)
        return result | {
            "pairs": len(joint),
            "coverage": len(joint) / len(self.examples),
            **figures,
            "both": sum(a == b > 0 for a, b in pairs),
            "only_candidate": sum(sign * b > sign * a for a, b in pairs),
            "only_baseline": sum(sign * a > sign * b for a, b in pairs),
            "neither": sum(a == b <= 0 for a, b in pairs),
        }

    def _test(self, baseline: Scores, candidate: Scores) -> PairedTest:
        joint = [key for key in candidate.means if key in baseline.means]
        groups = [self.groups[key] for key in joint]
        if self.counted:
            before, after = (self._by_group(scores, joint) for scores in (baseline, candidate))
            return paired_counts_test(before, after, self.counted.value, list(Counter(groups).values()))
        return paired_test([baseline.means[k] for k in joint], [candidate.means[k] for k in joint], groups)

    def _by_group(self, scores: Scores, keys: Iterable[str]) -> list[Counter[Any]]:
        groups: dict[str, Counter[Any]] = defaultdict(Counter)
        for key in keys:
            groups[self.groups[key]].update(scores.counts[key])
        return list(groups.values())


def confusion(task: Task, graded: Sequence[Episode]) -> dict[str, dict[str, int]]:
    """Counts by expected label, then by predicted label."""
    table: dict[str, dict[str, int]] = {}
    for (expected, predicted), count in sorted(Counter(filter(None, map(task.classify, graded))).items()):
        table.setdefault(expected, {})[predicted] = count
    return table
