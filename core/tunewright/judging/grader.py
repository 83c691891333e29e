"""Rubrics, and the questions put to a judge: a score, a group's scores, the better of two, and a label."""

import asyncio
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from string import ascii_uppercase
from typing import Any, TypeVar

from tunewright.base.cache import digest
from tunewright.base.episodes import Message, Score
from tunewright.base.errors import InputError, Ungraded, suggest
from tunewright.base.options import Options
from tunewright.base.text import as_text
from tunewright.data.text import read_text
from tunewright.judging.client import JudgeClient
from tunewright.judging.replies import read_option, read_score, read_scores
from tunewright.judging.transcript import DATA_NOTICE, Transcript, fence, show_candidates

T = TypeVar("T")

LARGEST_GROUP = 8
NAMED = {path.stem: path for path in sorted(Path(__file__).with_name("rubrics").glob("*.md"))}

SCORE = """Score the assistant from 0 (fails the rubric) to 1 (meets it fully).
Reply with one JSON object and nothing else: {"reasoning": "one or two sentences", "score": NUMBER}"""
RANK = """Score each candidate from 0 (fails the rubric) to 1 (meets it fully), giving a better one a higher \
score. Their order means nothing. Reply with one JSON object and nothing else, with one entry for each id:
{"scores": [{"id": ID, "reasoning": "one sentence", "score": NUMBER}]}"""
COMPARE = """Which candidate meets the rubric better? Their order means nothing, nor does length as such.
Reply with one JSON object and nothing else: {"reasoning": "one or two sentences", "winner": "A" or "B" or \
"tie"}"""
CHOOSE_SCORE = "Is the assistant's reply good, by the rubric? Answer Yes or No."
CHOOSE_BETTER = "Which candidate is better, by the rubric? Answer A or B."


@dataclass(frozen=True)
class Rubric:
    """A text that tells a judge what a good reply does, and the name under which it is reported."""

    name: str
    text: str


def load_rubric(source: str | Path = "default", folder: Path | None = None) -> Rubric:
    """Load a built-in rubric by its name, or a text file by its path relative to `folder`."""
    path = NAMED.get(str(source)) or (folder or Path()) / Path(source).expanduser()
    if not path.is_file():
        raise InputError(
            f"The rubric '{source}' is not a file or a built-in name. {suggest(path.stem, NAMED)}"
        )
    text = "\n".join(read_text(path).strip().splitlines())
    if not text:
        raise InputError(f"The rubric {source} is empty. Write in it what a good reply does.")
    return Rubric(str(source) if str(source) in NAMED else path.name, text)


class RubricOptions(Options):
    """The options of every reward and stage that grades against a rubric."""

    rubric: str = "default"
    """A text file, or one of default, correct, concise, support, safety and trader."""
    reference: bool = True
    """Show the judge the example's known answer, where it has one."""


def even_parts(items: Sequence[T], largest: int = LARGEST_GROUP) -> list[Sequence[T]]:
    """Split `items` into as few parts of at most `largest` as possible, of nearly equal size."""
    count = -(-len(items) // largest)
    return [items[index::count] for index in range(count)]


class Grader:
    """Scores, ranks and compares transcripts with a judge and a rubric.

    When one question fails, its Score holds the error. When the judge is down, RunError is raised.
    """

    def __init__(self, judge: JudgeClient, rubric: Rubric) -> None:
        self.judge = judge
        self.rubric = rubric

    async def score(self, transcript: Transcript) -> Score:
        """Score one transcript from 0 to 1."""
        try:
            if not self.judge.chooses:
                return await self.judge.ask(self._question(transcript.show(), SCORE), read_score)
            yes, _ = await self.judge.choose(self._question(transcript.show(), CHOOSE_SCORE), ["Yes", "No"])
            return Score(yes, feedback=f"The judge gives {yes:.0%} that the rubric is met.")
        except Ungraded as error:
            return Score(error=str(error))

    async def rank(self, group: Sequence[Transcript], seed: int = 0) -> list[Score]:
        """Scores relative to each other, in the order of `group`. Equal transcripts get equal scores."""
        keys = [digest([transcript.messages, transcript.reference]) for transcript in group]
        distinct = dict(zip(keys, group, strict=True))
        order = sorted(distinct)
        random.Random(digest([seed, order])).shuffle(order)
        # Probabilities order a group already, and scoring one at a time leaves no position to favour.
        parts = even_parts(order, 1 if self.judge.chooses else LARGEST_GROUP)
        ranked = await asyncio.gather(*(self._rank([distinct[key] for key in part]) for part in parts))
        scores = {
            k: s for part, got in zip(parts, ranked, strict=True) for k, s in zip(part, got, strict=True)
        }
        return [scores[key] for key in keys]

    async def compare(self, baseline: Transcript, candidate: Transcript) -> Score:
        """1 if the candidate is better, 0 if it is worse, 0.5 for a tie. Both orders are asked."""
        if baseline == candidate:
            return Score(0.5, feedback="The two are the same.")
        first, second = await asyncio.gather(
            self._prefer(candidate, baseline), self._prefer(baseline, candidate)
        )
        if first.value is None or second.value is None:
            return Score(error=first.error or second.error)
        # A judge that always picks one position cancels out here.
        lead = first.value - second.value
        value = 0.5 if abs(lead) < 1e-6 else float(lead > 0)
        flipped = (first.value - 0.5) * (second.value - 0.5) > 0
        return Score(value, {"judge_order_flips": flipped}, first.feedback and f"As A: {first.feedback}")

    async def _rank(self, part: Sequence[Transcript]) -> list[Score]:
        if len(part) == 1:
            return [await self.score(part[0])]
        named = dict(zip(ascii_uppercase, part, strict=False))
        question = self._question(show_candidates(named), f"The ids are {', '.join(named)}. {RANK}")
        try:
            scores = await self.judge.ask(question, lambda text: read_scores(text, named))
        except Ungraded as error:
            return [Score(error=str(error))] * len(part)
        return [scores[name] for name in named]

    async def _prefer(self, a: Transcript, b: Transcript) -> Score:
        """How far the judge prefers `a`, when that is shown first."""
        shown, values = show_candidates({"A": a, "B": b}), {"A": 1.0, "B": 0.0, "tie": 0.5}
        try:
            if self.judge.chooses:
                return Score((await self.judge.choose(self._question(shown, CHOOSE_BETTER), ["A", "B"]))[0])
            question = self._question(shown, COMPARE)
            winner, reasoning = await self.judge.ask(
                question, lambda t: read_option(t, "winner", list(values))
            )
            return Score(values[winner], feedback=reasoning)
        except Ungraded as error:
            return Score(error=str(error))

    def _question(self, shown: str, request: str) -> list[Message]:
        # The rubric goes first, where providers and local backends can reuse its computation.
        system = f"You judge an AI assistant's work. {DATA_NOTICE}\n\nRubric:\n{self.rubric.text}"
        return [{"role": "system", "content": system}, {"role": "user", "content": f"{shown}\n\n{request}"}]


def show_row(row: Mapping[str, Any]) -> str:
    """The row as text, with a `name: value` line for each field."""
    return "\n".join(f"{name}: {as_text(value)}" for name, value in row.items())


@dataclass(frozen=True)
class Labelling:
    """The labels that a judge may give a row, and their rules.

    A task works with `data label --task` if it has a `labelling()` method that returns one of these.
    """

    labels: Sequence[str]
    instructions: str  # what each label means
    field: str = "label"  # where a row keeps its label
    show: Callable[[Mapping[str, Any]], str] = show_row  # a row without its label, as text; may raise BadRow

    async def ask(self, judge: JudgeClient, shown: str) -> tuple[str, str]:
        """The label that the judge gives the text from `show`, and its reasoning. Raises Ungraded."""
        labels = list(self.labels)
        system = f"You label rows of data. {DATA_NOTICE}\n\n{self.instructions}\n\nLabels: {as_text(labels)}"
        form = 'one JSON object and nothing else: {"reasoning": "one sentence", "label": LABEL}'
        request = f"Which label fits this row? Reply with {'the label alone.' if judge.chooses else form}"
        user = f"{fence('row', shown)}\n\n{request}"
        question = [{"role": "system", "content": system}, {"role": "user", "content": user}]
        if not judge.chooses:
            return await judge.ask(question, lambda text: read_option(text, "label", labels))
        probability, label = max(zip(await judge.choose(question, labels), labels, strict=True))
        return label, f"The judge gives this label {probability:.0%}."
