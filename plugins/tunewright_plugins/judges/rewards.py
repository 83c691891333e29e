"""Rewards that ask a judge."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace

from tunewright import Context, Episode, Grader, Score, load_rubric
from tunewright.judging.grader import RubricOptions
from tunewright.judging.transcript import Transcript


class JudgeReward:
    """The base of the rewards that grade with a judge and a rubric."""

    def __init__(self, options: RubricOptions, context: Context) -> None:
        self.options = options
        self.settings = context.settings
        self.grader = Grader(context.judge(), load_rubric(options.rubric, context.settings.folder))

    def transcript(self, episode: Episode) -> Transcript:
        """The episode under the job's own system prompt, whichever one it was played with.

        Otherwise a rewritten prompt could lower the bar for itself, or tell the judge which arm it is.
        """
        own = [message for message in episode.example.messages[:1] if message["role"] == "system"]
        if self.settings.system_prompt is not None:
            own = [{"role": "system", "content": self.settings.system_prompt}]
        played = episode.messages
        rest = played[1:] if played and played[0]["role"] == "system" else played
        return Transcript.of(replace(episode, messages=[*own, *rest]), reference=self.options.reference)


class RubricReward(JudgeReward):
    """The reward `judge`, which scores each episode alone from 0 to 1."""

    async def __call__(self, group: Sequence[Episode]) -> Sequence[Score]:
        return await asyncio.gather(*(self.grader.score(self.transcript(episode)) for episode in group))


class RankingReward(JudgeReward):
    """The reward `judge-rank`, which scores the episodes of a group against each other."""

    async def __call__(self, group: Sequence[Episode]) -> Sequence[Score]:
        return await self.grader.rank([self.transcript(episode) for episode in group], self.settings.seed)

    async def compare(self, baseline: Episode, candidate: Episode) -> Score:
        """1 if the judge prefers the candidate, 0 if it prefers the baseline, and 0.5 for a tie."""
        return await self.grader.compare(self.transcript(baseline), self.transcript(candidate))
