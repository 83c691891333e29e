"""Rewards: the protocol, and weighted mixes."""

import asyncio
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from tunewright.base.episodes import Episode, Score
from tunewright.base.errors import InputError, RunError, Ungraded


class Reward(Protocol):
    """Scores episodes. It sees all episodes of one example at once, so it can also rank them."""

    async def __call__(self, group: Sequence[Episode]) -> Sequence[Score]:
        """One score for each episode of one example, in order."""


@runtime_checkable
class PairwiseReward(Protocol):
    """A reward whose scores mean something only within a group. Evaluation uses `compare` instead."""

    async def compare(self, baseline: Episode, candidate: Episode) -> Score:
        """1 if the candidate is better, 0 if it is worse, 0.5 for a tie."""


@runtime_checkable
class TargetReward(Protocol):
    """A reward that only compares two texts, so that it can be tried on the targets before any model runs."""

    def target_text(self, target: Any) -> str:
        """An example's target, as a perfect reply would write it."""

    def grade_text(self, reply: str, target: str) -> Score:
        """The score of a reply against a target's text. It may raise `Ungraded`."""


class RewardCrash(Score):
    """The error of a reward function that broke on the reply itself, and not for an outage."""


NOT_APPLICABLE = Score(error="no reward applies to this example")  # a mix leaves such a part out


def split_weight(spec: str) -> tuple[str, float]:
    """Read SPEC[@WEIGHT]."""
    name, at, weight = spec.rpartition("@")
    if not at or ".py:" in weight:
        return spec, 1.0
    try:
        if math.isfinite(float(weight)):
            return name, float(weight)
    except ValueError:
        pass
    raise InputError(f"The weight in '{spec}' is not a number. Write it as NAME@0.5.")


@dataclass(frozen=True)
class Weighted:
    """A reward with its name and its weight in a mix."""

    name: str
    reward: Reward
    weight: float = 1.0


@dataclass(frozen=True)
class RewardMix:
    """A weighted sum of rewards. If any of them fails on an episode, the episode is ungraded."""

    parts: Sequence[Weighted]

    @property
    def is_pairwise(self) -> bool:
        """Whether some part's scores mean something only within a group."""
        return any(isinstance(part.reward, PairwiseReward) for part in self.parts)

    async def grade(self, group: Sequence[Episode], against: Sequence[Episode] | None = None) -> None:
        """Set each episode's score. `against` holds the base model's episodes, for pairwise rewards."""
        if not self.parts:
            raise InputError("This task has no reward of its own. Name one with --reward.")
        for episode in group:
            if episode.error is not None:
                episode.score = Score(error=episode.error)
        played = [episode for episode in group if episode.error is None]
        if played:
            columns = await asyncio.gather(*(_scores(part, played, against) for part in self.parts))
            for episode, scores in zip(played, zip(*columns, strict=True), strict=True):
                episode.score = self._combine(scores)

    def _combine(self, scores: Sequence[Score]) -> Score:
        metrics = {name: value for score in scores for name, value in score.metrics.items()}
        feedback = "\n".join(score.feedback for score in scores if score.feedback)
        given = [pair for pair in zip(self.parts, scores, strict=True) if pair[1] is not NOT_APPLICABLE]
        if not given:
            return NOT_APPLICABLE
        if errors := [score.error for _, score in given if score.error is not None]:
            kind = RewardCrash if any(isinstance(score, RewardCrash) for score in scores) else Score
            return kind(None, metrics, feedback, "; ".join(errors))
        values = [(part, score.value or 0.0) for part, score in given]
        if len(self.parts) > 1:
            metrics |= {f"reward_{part.name}": value for part, value in values}
        return Score(sum(part.weight * value for part, value in values), metrics, feedback)


async def _scores(part: Weighted, group: list[Episode], against: Sequence[Episode] | None) -> Sequence[Score]:
    try:
        if against is not None and isinstance(part.reward, PairwiseReward):
            return await asyncio.gather(*(_compare(part.reward, against[e.sample], e) for e in group))
        scores = await part.reward(group)
    except Ungraded as error:
        return [Score(error=str(error))] * len(group)
    if len(scores) != len(group):
        raise RunError(
            f"The reward '{part.name}' gave {len(scores)} scores for {len(group)} episodes. "
            "It must return one Score for each."
        )
    return scores


async def _compare(reward: PairwiseReward, baseline: Episode, candidate: Episode) -> Score:
    if baseline.error is not None:
        return Score(error=baseline.error)
    return Score(0.5) if baseline is candidate else await reward.compare(baseline, candidate)
