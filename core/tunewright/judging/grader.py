"""The questions put to a judge: one score, a group's scores, and the better of two."""

import asyncio
import random
from collections.abc import Sequence
from string import ascii_uppercase
from typing import TypeVar

from tunewright.base.cache import digest
from tunewright.base.episodes import Message, Score
from tunewright.base.errors import Ungraded
from tunewright.judging.client import JudgeClient
from tunewright.judging.replies import read_option, read_score, read_scores
from tunewright.judging.rubric import Rubric
from tunewright.judging.transcript import DATA_NOTICE, Transcript, show_candidates

T = TypeVar("T")

LARGEST_GROUP = 8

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
