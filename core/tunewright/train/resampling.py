"""Sampling again where a group has little to teach: it is solved, or has settled on a poorer reply.

A behaviour that was not paid early can fall from 1 in 100 to 1 in 100,000 within ten steps, and no
temperature brings it back. The model that the stage started from still ranks it high. So a settled reply is
played again, each time with one of that model's other choices at one place. Those are its detours.
"""

import math
import random
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from itertools import chain

from tunewright.base.episodes import Episode, Example, Turn
from tunewright.base.process import map_bounded
from tunewright.base.seeds import derive_seed, seeded_sample
from tunewright.chat.constraints import Constraint
from tunewright.chat.local import LocalModel
from tunewright.compute.policy import TRAINABLE, Event, Request
from tunewright.play.player import Player
from tunewright.train.rollouts import Groups, Rollouts, is_tied, rewards_of

Opening = list[int]  # the first tokens of a reply
# A reply's form is mostly decided where it begins and closes, and a detour near the end costs few tokens.
ALTERNATIVES, CLOSING_ALTERNATIVES = 4, 16
MOST_SETTLED = 1 / 3  # the share of a step's groups that get detours, which bounds their cost


@dataclass(frozen=True)
class Resampler:
    rollouts: Rollouts
    model: LocalModel
    reference: str | None  # the adapter that the stage started from

    def __call__(self, step: int, played: Groups) -> Groups:
        """The groups to learn from, which are as many and as large as those that were played."""
        training = self.rollouts.training
        earlier = [line["best_reward"] for line in training.history if "best_reward" in line]
        best = max(chain(earlier, *map(rewards_of, played)), default=0.0)
        seed = derive_seed(training.seed, "resample", step)
        return self._with_detours(self._without_solved(played, best, seed), best, seed)

    def _without_solved(self, played: Groups, best: float, seed: int) -> Groups:
        """A group that always earns the best reward so far makes way for another example's."""
        solved = [at for at, own in enumerate(map(rewards_of, played)) if own and is_tied([*own, best])]
        if not solved:
            return played
        in_step = {group[0].example.id for group in played}
        others = [example for example in self.rollouts.pool() if example.id not in in_step]
        player = self.rollouts.player(self.model, TRAINABLE)
        fresh = self.rollouts.groups(player, seeded_sample(others, len(solved), seed), seed)
        replaced = dict(zip(solved, fresh, strict=False))
        return [replaced.get(at, group) for at, group in enumerate(played)]

    def _with_detours(self, groups: Groups, best: float, seed: int) -> Groups:
        training = self.rollouts.training
        settled = [episode for group in groups if (episode := settled_episode(group, best))]
        settled = seeded_sample(settled, math.ceil(MOST_SETTLED * len(groups)), seed)
        wait, mine = training.job.context.wait, training.world.share(settled)
        openings = {e.example.id: wait(self._openings(e.turns[0], seed)) for e in mine}
        greedy = replace(self.rollouts.sampling, temperature=0.0)
        player = Detours(training.job.task, self.model, greedy, TRAINABLE, training.system_prompt)
        tried = self.rollouts.groups(replace(player, openings=openings), [e.example for e in settled], seed)
        by_example = {group[0].example.id: group for group in tried}
        return [with_better(group, by_example.get(group[0].example.id, ())) for group in groups]

    async def _openings(self, turn: Turn, seed: int) -> list[Opening]:
        """The reply up to a few places, each time with one of the start's other choices there."""
        last = len(turn.tokens) - 1
        places = dict.fromkeys((0, random.Random(seed).randint(0, last), last), ALTERNATIVES)
        places[max(last - 1, 0)] = CLOSING_ALTERNATIVES

        async def at(place: int) -> list[Opening]:
            before, count = turn.tokens[:place], places[place]
            request = Request(turn.prompt + before, 1, adapter=self.reference, top_logprobs=count + 1)
            [event] = [event async for event in self.model.stream(request)]
            return [[*before, token] for token, _ in event.top if token != turn.tokens[place]][:count]

        return list(chain(*await map_bounded(at, list(places), len(places))))


def settled_episode(group: Sequence[Episode], best: float) -> Episode | None:
    """An episode with the group's highest reward, if half of the group have that and it is not the best.

    A noisy reward never settles, so its luck is not chased.
    """
    highest = max(rewards_of(group), default=best)
    top = [e for e in group if e.value is not None and is_tied([e.value, highest])]
    if is_tied([highest, best]) or highest > best or len(top) < max(len(group) / 2, 2):
        return None
    # Under a constraint `exploration` serves, and a reply that was cut off has no close.
    return next((e for e in top if e.turns and not e.turns[0].masks and not e.truncated), None)


def with_better(group: Sequence[Episode], detours: Sequence[Episode]) -> list[Episode]:
    """The group, in which the detours that beat all of its episodes take the place of up to half."""
    highest = max(rewards_of(group), default=math.inf)
    better = [
        e for e in detours if e.value is not None and e.value > highest and not is_tied([e.value, highest])
    ]
    better = sorted(better, key=lambda episode: -(episode.value or 0.0))[: len(group) // 2]
    return [*better, *group[len(better) :]]


@dataclass(frozen=True)
class Detours(Player):
    """Plays an example once for each of its openings."""

    openings: Mapping[str, Sequence[Opening]] = field(default_factory=dict)  # by the example's id

    async def play_group(self, example: Example, seed: int, size: int) -> list[Episode]:
        assert isinstance(self.model, LocalModel)
        players = [replace(self, model=Opened(self.model, each)) for each in self.openings[example.id]]
        return await map_bounded(
            lambda at: players[at].play(example, seed, at), range(len(players)), len(players)
        )


class Opened(LocalModel):
    """The same weights and batch, whose first reply begins with the given tokens."""

    def __init__(self, model: LocalModel, opening: Opening) -> None:
        vars(self).update(vars(model))
        self._opening = opening

    async def stream(
        self, request: Request, constraint: Constraint | None = None, shares: dict[str, float] | None = None
    ) -> AsyncGenerator[Event, None]:
        opening, self._opening = self._opening[: request.max_tokens], []
        for count, token in enumerate(opening, 1):
            is_stop, is_full = token in request.stop_tokens, count == request.max_tokens
            yield Event(-1, token, 0.0, "stop" if is_stop else "length" if is_full else None)
            if is_stop or is_full:
                return
        rest = replace(
            request, prompt=[*request.prompt, *opening], max_tokens=request.max_tokens - len(opening)
        )
        async with aclosing(super().stream(rest, constraint, shares)) as events:
            async for event in events:
                yield event
