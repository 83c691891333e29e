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
from tunewright.train.rollouts import TIE, Groups, Rollouts, is_tied, rewards_of

Opening = list[int]  # the first tokens of a reply
# A reply's form is mostly decided where it begins and closes, and a detour near the end costs few tokens.
ALTERNATIVES, CLOSING_ALTERNATIVES = 4, 16
DETOURS = 3 * ALTERNATIVES + CLOSING_ALTERNATIVES  # of one reply. A step has about one for each episode.


@dataclass
class Resampler:
    rollouts: Rollouts
    model: LocalModel
    reference: str | None  # the adapter that the stage started from
    episodes: list[Episode] = field(default_factory=list)  # all that it has played

    def __call__(self, step: int, played: Groups) -> Groups:
        """The groups to learn from, which are as many and as large as those that were played."""
        training = self.rollouts.training
        keys = ("reward", "best_reward")
        seen = [line[key] for line in training.history for key in keys if key in line]
        seen += chain(*map(rewards_of, played))
        best = math.inf if is_tied(seen) else max(seen)  # all that it has done so far may have failed
        seed = derive_seed(training.seed, "resample", step)
        groups = self._without_solved(played, best, seed)
        # The KL penalty keeps the start's choices alive itself, and its estimate needs sampled tokens.
        return groups if self.rollouts.options.beta else self._with_detours(groups, best, seed)

    def _without_solved(self, played: Groups, best: float, seed: int) -> Groups:
        """A group that always earns the best reward so far makes way for another example's."""
        solved = [at for at, own in enumerate(map(rewards_of, played)) if own and is_tied([*own, best])]
        if not solved:
            return played
        in_step = {group[0].example.id for group in played}
        others = [example for example in self.rollouts.pool() if example.id not in in_step]
        player = self.rollouts.player(self.model, TRAINABLE)
        fresh = self._play(player, seeded_sample(others, len(solved), seed), seed)
        replaced = dict(zip(solved, fresh, strict=False))
        return [replaced.get(at, group) for at, group in enumerate(played)]

    def _with_detours(self, groups: Groups, best: float, seed: int) -> Groups:
        """A detour must beat the unchanged reply twice, graded beside it. So luck and ranks mislead less."""
        training = self.rollouts.training
        settled = [episode for group in groups if (episode := settled_episode(group, best))]
        settled = seeded_sample(settled, math.ceil(sum(map(len, groups)) / DETOURS), seed)
        wait, mine = training.job.context.wait, training.world.share(settled)
        openings = {e.example.id: wait(self._openings(e.turns[0], seed)) for e in mine}
        greedy = replace(self.rollouts.sampling, temperature=0.0)
        player = Detours(training.job.task, self.model, greedy, TRAINABLE, training.system_prompt)
        tried = [[episode] for episode in settled]
        for attempt in range(2):
            examples, own = [group[0].example for group in tried], replace(player, openings=openings)
            tried = [
                [unchanged, *better]
                for unchanged, *detours in self._play(own, examples, derive_seed(seed, attempt))
                if unchanged.turns and (better := above(detours, unchanged.value))
            ]
            openings = {group[0].example.id: [e.turns[0].tokens for e in group] for group in tried}
        found = {unchanged.example.id: better for unchanged, *better in tried}
        return [with_better(group, found.get(group[0].example.id, ())) for group in groups]

    def _play(self, player: Player, examples: Sequence[Example], seed: int) -> Groups:
        groups = self.rollouts.training.world.join(self.rollouts.groups(player, examples, seed))
        self.episodes += chain(*groups)
        return groups

    async def _openings(self, turn: Turn, seed: int) -> list[Opening]:
        """The whole reply, and then the reply up to a few places with the start's other choices there."""
        last = len(turn.tokens) - 1
        places = dict.fromkeys((0, random.Random(seed).randint(0, last), last), ALTERNATIVES)
        places[max(last - 1, 0)] = CLOSING_ALTERNATIVES

        async def at(place: int) -> list[Opening]:
            before, count = turn.tokens[:place], places[place]
            request = Request(turn.prompt + before, 1, adapter=self.reference, top_logprobs=count + 1)
            [event] = [event async for event in self.model.stream(request)]
            return [[*before, token] for token, _ in event.top if token != turn.tokens[place]][:count]

        return [turn.tokens, *chain(*await map_bounded(at, list(places), len(places)))]


def settled_episode(group: Sequence[Episode], best: float) -> Episode | None:
    """An episode with the group's highest reward, if half of the group have that and it is not the best."""
    highest = max(rewards_of(group), default=best)
    top = [e for e in group if e.value is not None and is_tied([e.value, highest])]
    if highest > best - TIE or len(top) < max(len(group) / 2, 2):
        return None
    # Under a constraint `exploration` serves, and a reply that was cut off has no close.
    return next((e for e in top if e.turns and not e.turns[0].masks and not e.truncated), None)


def above(episodes: Sequence[Episode], reward: float | None) -> list[Episode]:
    """Those that earned more than this, best first. A reward that crashed was never earned."""
    earned = [e for e in episodes if e.value is not None and e.error is None and e.turns]
    ranked = sorted(earned, key=lambda episode: -(episode.value or 0.0))
    return [] if reward is None else [e for e in ranked if (e.value or 0.0) > reward + TIE]


def with_better(group: Sequence[Episode], detours: Sequence[Episode]) -> list[Episode]:
    """The group, in which the detours that beat all of its episodes take the place of up to half."""
    better = above(detours, max(rewards_of(group), default=None))[: len(group) // 2]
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
