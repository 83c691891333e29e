"""Every example that the last model got wrong, with tags by which the report filters them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tunewright.base.episodes import Episode
from tunewright.base.text import as_text
from tunewright.evaluate.changes import clip, turns_of
from tunewright.evaluate.rival import prompt_text
from tunewright.evaluate.scoring import example_means, headline
from tunewright.play.task import Task


@dataclass(frozen=True)
class Mistake:
    id: str
    prompt: str
    expected: str
    said: str
    note: str  # the reward's feedback
    score: float
    tags: list[str]


def list_mistakes(
    episodes: Sequence[Episode], metric: str, task: Task | None, rivals: Mapping[str, Sequence[Episode]]
) -> list[Mistake]:
    """The lowest scores first. An example counts as wrong when it falls short of 1, or of the best score."""
    means = example_means(episodes, metric)
    best = max([1.0, *means.values()])
    theirs = {name: example_means(played, metric) for name, played in rivals.items()}
    graded = sorted(
        (e for e in episodes if headline(e, metric) is not None), key=lambda e: -(headline(e, metric) or 0)
    )
    worst = {episode.example.id: episode for episode in graded}
    mistakes = []
    for key in sorted((key for key in means if means[key] < best), key=means.__getitem__):
        episode, example = worst[key], worst[key].example
        tags = [
            *_tags(episode, task),
            *(f"{name} did better" for name in theirs if theirs[name].get(key, -math.inf) > means[key]),
        ]
        said = "\n".join(text for _, text in turns_of(episode.messages)[len(turns_of(example.messages)) :])
        expected = "" if example.target is None else as_text(example.target)
        note = episode.score.feedback if episode.score else ""
        asked = prompt_text(example.messages)
        mistakes.append(Mistake(key, clip(asked), clip(expected), clip(said), clip(note), means[key], tags))
    return mistakes


def _tags(episode: Episode, task: Task | None) -> list[str]:
    tags = [f"{dimension}: {value}" for dimension, value in episode.example.slices.items()]
    if task and (labels := task.classify(episode)):
        tags += [f"expected: {labels[0]}", f"said: {labels[1]}"]
    if task and (fields := task.fields(episode)):
        due, said = fields
        tags += [f"wrong field: {name}" for name in {**due, **said} if due.get(name) != said.get(name)]
    return tags + ["cut off"] * episode.truncated
