"""The one loop that plays and grades groups of episodes, and the one rule for those left ungraded."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from pydantic import Field, NonNegativeFloat, PositiveInt

from tunewright.base.episodes import Episode, Example
from tunewright.base.errors import RunError
from tunewright.base.options import Options
from tunewright.base.process import map_bounded
from tunewright.chat.constraints import ConstraintSetting
from tunewright.chat.model import Sampling
from tunewright.play.player import Player
from tunewright.play.rewards import RewardMix
from tunewright.play.task import Task

Baseline = Callable[[Example], Sequence[Episode] | None]


class PlayOptions(Options):
    """The options of the stages that let a model play without training it."""

    temperature: NonNegativeFloat | None = None
    """The sampling temperature. By default 0 for one sample and 1 for several."""
    limit: PositiveInt | None = None
    """Play a seeded sample of this many examples."""
    samples: PositiveInt = 1
    """Episodes for each example."""
    top_p: float = Field(default=1.0, gt=0, le=1)
    """Sample from the likeliest tokens that make up this share of the probability."""
    max_tokens: PositiveInt | None = None
    """The longest reply. By default the task decides."""
    concurrency: PositiveInt = 64
    """Episodes in play at once."""
    max_ungraded: float = Field(default=0.1, ge=0, le=1)
    """Fail when more than this share of a model's episodes could not be played or graded."""

    def sampling(self, task: Task, constraint: ConstraintSetting = None) -> Sampling:
        temperature = float(self.samples > 1) if self.temperature is None else self.temperature
        return Sampling(self.max_tokens or task.max_tokens, temperature, self.top_p, constraint)


async def play_groups(
    player: Player,
    rewards: RewardMix | None,
    examples: Sequence[Example],
    seed: int,
    size: int = 1,
    *,
    concurrency: int | None = None,
    baseline: Baseline | None = None,
    on_start: Callable[[Example], None] | None = None,
    on_group: Callable[[Example, list[Episode]], None] | None = None,
    keep_tokens: bool = False,
) -> list[list[Episode]]:
    """Play each example `size` times, with `concurrency` episodes at once, and grade each group as it ends.

    A pairwise reward compares with the episodes that `baseline` gives, or the group with itself if none.
    """

    async def play(example: Example) -> list[Episode]:
        if on_start is not None:
            on_start(example)
        group = await player.play_group(example, seed, size)
        if rewards is not None:
            await rewards.grade(group, (baseline(example) or group) if baseline else None)
        group = group if keep_tokens else [replace(episode, turns=[]) for episode in group]
        if on_group is not None:
            on_group(example, group)
        return group

    return await map_bounded(play, examples, concurrency // size if concurrency else len(examples))


def failures(episodes: Iterable[Episode]) -> Counter[str]:
    """The causes for which episodes could not be played or graded, with their counts."""
    return Counter(episode.failure for episode in episodes if episode.failure)


def check_ungraded(causes: Counter[str], total: int, allowed: float, what: str, remedy: str) -> str | None:
    """Fail if all `total` of `what` are ungraded, or more than the `allowed` share.

    Returns a warning to show if fewer are, and None if none is.
    """
    if not (count := causes.total()):
        return None
    cause = causes.most_common(1)[0][0]
    message = f"{count} of {total} {what} could not be graded. The commonest cause: {cause}."
    if count > allowed * total + 1e-9 or count == total:
        raise RunError(f"{message} {remedy}")
    return message
