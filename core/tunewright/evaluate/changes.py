"""The examples that a report shows side by side: those that got better, and those that got worse."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tunewright.base.episodes import Episode, Message
from tunewright.evaluate.scoring import example_means, headline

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


def list_changes(played: Mapping[str, Sequence[Episode]], metric: str) -> list[Listing]:
    """The last model against the first and against the one before it, the largest changes first."""
    means = {model: example_means(episodes, metric) for model, episodes in played.items()}
    *earlier, last = played
    after = means[last]

    def listing(title: str, keys: Sequence[str], models: Sequence[str]) -> Listing:
        cases = [_case(key, {m: (played[m], means[m][key]) for m in models}, metric) for key in keys[:SHOWN]]
        return Listing(title, len(keys), cases)

    listings = []
    for other in dict.fromkeys(earlier[:1] + earlier[-1:]):
        gains = {key: after[key] - before for key, before in means[other].items() if key in after}
        ranked = sorted(gains, key=lambda key: -abs(gains[key]))
        for word, sign in (("better", 1), ("worse", -1)):
            keys = [key for key in ranked if sign * gains[key] > 0]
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


def message_text(message: Message) -> str:
    calls = [json.dumps(call.get("function", call), default=str) for call in message.get("tool_calls") or ()]
    return "\n".join([str(message.get("content") or ""), *calls]).strip()


def clip(text: str) -> str:
    if len(text) <= LONGEST_TEXT:
        return text
    half = LONGEST_TEXT // 2
    return (
        f"{text[:half]}\n[{len(text) - 2 * half:,} characters left out; see episodes.jsonl]\n{text[-half:]}"
    )
