"""The examples that a report shows: the last model's mistakes, and what got better or worse."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

from tunewright.base.episodes import Episode, Message
from tunewright.base.text import as_text
from tunewright.chat.encoder import message_text, prompt_text
from tunewright.chat.quotes import quoted_text
from tunewright.evaluate.metrics import episode_items
from tunewright.evaluate.results import example_means, headline
from tunewright.play.task import Task

SHOWN = 8
LONGEST_TEXT = 3000


@dataclass(frozen=True)
class Answer:
    model: str
    score: float
    turns: list[tuple[str, str]]  # role and text
    feedback: str


@dataclass(frozen=True)
class Case:
    id: str
    slices: Sequence[str]
    prompt: list[tuple[str, str]]
    target: str
    answers: list[Answer]


@dataclass(frozen=True)
class Listing:
    title: str
    total: int
    cases: list[Case]


def list_changes(played: Mapping[str, Sequence[Episode]], metric: str, sign: int) -> list[Listing]:
    """The last model against the first and against the one before it, the largest changes first."""
    means = {model: example_means(episodes, metric) for model, episodes in played.items()}
    *earlier, last = played
    after = means[last]

    def listing(title: str, keys: Sequence[str], models: Sequence[str]) -> Listing:
        cases = [_case(key, {m: (played[m], means[m][key]) for m in models}, metric) for key in keys[:SHOWN]]
        return Listing(title, len(keys), cases)

    listings = []
    for other in dict.fromkeys(earlier[:1] + earlier[-1:]):
        gains = {key: sign * (after[key] - before) for key, before in means[other].items() if key in after}
        ranked = sorted(gains, key=lambda key: -abs(gains[key]))
        for word, side in (("better", 1), ("worse", -1)):
            keys = [key for key in ranked if side * gains[key] > 0]
            listings.append(listing(f"{last} did {word} than {other}", keys, [other, last]))
    return listings


def _case(key: str, models: Mapping[str, tuple[Sequence[Episode], float]], metric: str) -> Case:
    typical = {model: _typical(episodes, key, mean, metric) for model, (episodes, mean) in models.items()}
    example = next(iter(typical.values())).example
    prompt = turns_of(example.messages)
    answers = [
        Answer(
            model,
            models[model][1],
            turns_of(e.messages)[len(prompt) :],
            clip(e.score.feedback if e.score else ""),
        )
        for model, e in typical.items()
    ]
    target = "" if example.target is None else clip(str(example.target))
    return Case(key, list(example.slices.values()), prompt, target, answers)


def _typical(episodes: Sequence[Episode], key: str, mean: float, metric: str) -> Episode:
    """Of an example's samples, the one nearest to their mean."""
    graded = [e for e in episodes if e.example.id == key and headline(e, metric) is not None]
    return min(graded, key=lambda episode: abs((headline(episode, metric) or 0.0) - mean))


def turns_of(messages: Sequence[Message]) -> list[tuple[str, str]]:
    return [
        (message["role"], clip(message_text(message))) for message in messages if message["role"] != "system"
    ]


def clip(text: str, longest: int = LONGEST_TEXT) -> str:
    """The text, without its middle if it is too long."""
    if len(text) <= longest:
        return text
    half = longest // 2
    return f"{text[:half]}\n[{len(text) - 2 * half:,} characters left out]\n{text[-half:]}"


@dataclass(frozen=True)
class Mistake:
    id: str
    prompt: str
    expected: str
    predicted: str
    note: str  # the reward's feedback
    score: float
    tags: list[str]
    marked: list[tuple[str, bool, str]]  # the prompt in pieces, each with whether it is wrong and a note


def list_mistakes(
    episodes: Sequence[Episode],
    metric: str,
    sign: int,
    task: Task | None,
    rivals: Mapping[str, Sequence[Episode]],
) -> list[Mistake]:
    """The worst first. An example is wrong when it falls short of the perfect score, or of the best."""
    means = example_means(episodes, metric)
    best = max([1.0, *means.values()]) if sign > 0 else min([0.0, *means.values()])
    theirs = {name: example_means(played, metric) for name, played in rivals.items()}
    graded = sorted(
        (e for e in episodes if headline(e, metric) is not None),
        key=lambda e: -sign * (headline(e, metric) or 0),
    )
    worst = {episode.example.id: episode for episode in graded}
    mistakes = []
    for key in sorted((key for key in means if means[key] != best), key=lambda key: sign * means[key]):
        episode, example = worst[key], worst[key].example
        tags = [
            *_tags(episode, task),
            *(
                f"{name} did better"
                for name in theirs
                if sign * (theirs[name].get(key, means[key]) - means[key]) > 0
            ),
        ]
        predicted = "\n".join(
            text for _, text in turns_of(episode.messages)[len(turns_of(example.messages)) :]
        )
        expected = "" if example.target is None else as_text(example.target)
        note = episode.score.feedback if episode.score else ""
        asked = prompt_text(example.messages)
        mistakes.append(
            Mistake(
                key,
                clip(asked),
                clip(expected),
                clip(predicted),
                clip(note),
                means[key],
                tags,
                _marked(episode, task),
            )
        )
    return mistakes


def _marked(episode: Episode, task: Task | None) -> list[tuple[str, bool, str]]:
    """Empty unless the shape marks some words. Marks may overlap, and each note follows its mark's end."""
    shape, text = task.shape if task else None, quoted_text(episode.example.messages)
    marks = shape.marks(shape.reply_text(episode), as_text(episode.example.target), text) if shape else ()
    edges = sorted({0, len(text), *(edge for start, end, _ in marks for edge in (start, end))})
    return [
        (
            clip(text[left:right]),
            any(start <= left < end for start, end, _ in marks),
            ", ".join(dict.fromkeys(note for _, end, note in marks if end == right)),
        )
        for left, right in pairwise(edges if marks else ())
    ]


def list_points(episodes: Sequence[Episode], task: Task | None) -> list[tuple[float, float]]:
    """The true and the predicted number of each graded episode, where the answers are numbers."""
    if not (task and (shape := task.shape)):
        return []
    graded = (episode for episode in episodes if episode.value is not None)
    return [point for e in graded if (point := shape.point(shape.reply_text(e), as_text(e.example.target)))]


def _tags(episode: Episode, task: Task | None) -> list[str]:
    tags = [f"{dimension}: {value}" for dimension, value in episode.example.slices.items()]
    if task and (labels := task.classify(episode)):
        tags += [f"expected: {labels[0]}", f"said: {labels[1]}"]
    if task and (items := episode_items(task, episode)):
        said, due = items
        wrong = dict.fromkeys(name for name, _ in (due - said) + (said - due))
        tags += [f"wrong {task.shape.item_name if task.shape else 'field'}: {name}" for name in wrong]
    return tags + ["cut off"] * episode.truncated
