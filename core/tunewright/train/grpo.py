"""GRPO: play each example several times, and move towards the episodes that beat their group."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean, stdev
from typing import Any

from tunewright.adapters.models import find_model
from tunewright.base.arrays import Floats
from tunewright.base.episodes import Episode, Example, Split
from tunewright.base.errors import InputError
from tunewright.chat.local import LocalModel
from tunewright.chat.rows import turn_rows
from tunewright.compute.masks import Mask, allowed_tokens
from tunewright.compute.policy import TRAINABLE, Group, Metrics, Row
from tunewright.play.groups import failures
from tunewright.run.run import Run
from tunewright.train.defaults import fitting_rate
from tunewright.train.losses import ConstraintRow, PolicyGradient
from tunewright.train.method import Batch, Method
from tunewright.train.options import GrpoOptions
from tunewright.train.resampling import Resampler
from tunewright.train.rollouts import Rollouts, is_tied, sampled_tokens, turns_by_state
from tunewright.train.stage import Gathered, TrainStage
from tunewright.train.training import Training
from tunewright.train.trials import try_rewards
from tunewright.tuned.interface import check_prompt_lengths, obeyed

log = logging.getLogger(__name__)

SMALL_MODEL_RATE, WIDEST_SMALL_MODEL = 3e-4, 1024
LEARNED_CONSTRAINT_LOSS = 0.05  # for a whole reply
MOST_OPTIONS = 32  # with more, the model is writing text and not making a choice


class Grpo(Method[GrpoOptions]):
    def __init__(self, training: Training, model: LocalModel) -> None:
        super().__init__(training, model)
        self.rollouts = Rollouts(training, self.options)

    def batch(self, step: int) -> Batch:
        options, rollouts = self.options, self.rollouts
        # Sample a group of episodes for each example, and grade each group as it ends.
        played = first = self.training.world.join(rollouts.play(step, self.model, TRAINABLE))
        further: Metrics = {}
        if self.resamples():
            played = (resampler := Resampler(rollouts, self.model, self.reference))(step, first)
            further = {
                "resampled": len(resampler.episodes),
                "resampled_ungraded": failures(resampler.episodes).total(),
            }
        metrics = rollouts.review(step, first, played) | further
        # Advantages: how far each episode's reward lies above the mean of its group.
        groups = weighted_groups(played, options, rollouts.sampling.max_tokens)
        # The loss, with the log-probabilities that its KL penalty and its clipping compare with.
        if options.beta:
            groups = self.with_logprobs(groups, "reference_logprobs", self.reference, options.temperature)
        if options.exploration:
            if step == 0:
                check_choices(groups)
            groups = with_options(groups, exploration_weight(options.exploration, step, self.training.steps))
        if options.iterations > 1:
            groups = self.with_logprobs(groups, "old_logprobs", TRAINABLE, options.temperature)
        if options.learn_constraint:
            groups = with_constraint_rows(groups, played, in_tied=(needed := self.needs_its_constraint()))
            if needed or step == 0:
                groups = without_favour(
                    groups, lambda rows: self.logprobs(rows, TRAINABLE, options.temperature)
                )
        loss = PolicyGradient(options.temperature, options.epsilon, options.beta)
        # Update: that many Adam steps on the gradient of this loss.
        return Batch([group for group in groups if group], loss, metrics, updates=options.iterations)

    def validate(self) -> Mapping[str, Any]:
        return self.rollouts.validate(self.model, TRAINABLE)

    def resamples(self) -> bool:
        """Not where samples cost money, or where the step does not go by rewards that hold across groups."""
        job = self.training.job
        is_paid = job.settings.judge is not None or job.context.backend().hosted
        return self.options.resample and not (is_paid or job.rewards.is_pairwise or self.options.turn_credit)

    def needs_its_constraint(self) -> bool:
        """Whether, at the last step, the model would still have left the constraint if it could."""
        last = self.training.history[-1] if self.training.history else {}
        return bool(last.get("constraint_loss", 0) * last.get("reply_tokens", 1) > LEARNED_CONSTRAINT_LOSS)

    def reason_to_stop(self) -> str | None:
        patience, history = self.options.patience, self.training.history
        if self.needs_its_constraint():
            return None
        if patience and len(history) >= patience and all(line["tied"] == 1 for line in history[-patience:]):
            return f"every group was tied for {patience} steps (-o train.patience allows more)"
        return None


def weighted_groups(
    played: Sequence[Sequence[Episode]], options: GrpoOptions, max_tokens: int
) -> list[Group]:
    """Each group's rows that have a gradient. A tied group counts in the normaliser, and has none."""
    graded = [[episode for episode in group if episode.value is not None] for group in played]
    episodes = sum(map(len, graded))
    tokens = sum(sampled_tokens(episode) for group in graded for episode in group)
    share = options.turn_credit
    compare = partial(advantages, scale=options.scale_rewards, temperature=options.reward_temperature)
    own = turn_advantages([episode for group in graded for episode in group], compare) if share else {}
    groups: list[Group] = []
    for group in graded:
        rows = []
        rewards = [episode.value or 0.0 for episode in group]
        for episode, whole in zip(group, compare(rewards), strict=True):
            divisor = {
                "dapo": tokens,
                "dr_grpo": episodes * max_tokens,
                "grpo": episodes * sampled_tokens(episode),
            }
            for turns in [[turn] for turn in episode.turns] if share else [episode.turns]:
                advantage = (1 - share) * whole + share * own.get(id(turns[0]), 0.0) if share else whole
                if advantage or options.beta or options.exploration:
                    rows += [
                        replace(row, advantage=advantage, weight=1 / divisor[options.loss])
                        for row in turn_rows(turns)
                    ]
        groups.append(rows)
    return groups


def with_constraint_rows(
    groups: Sequence[Group], played: Sequence[Sequence[Episode]], in_tied: bool
) -> list[Group]:
    """Add the rows that teach the constraint. In a tied group they cost a pass of their own."""
    taught = [episodes if group or in_tied else () for group, episodes in zip(groups, played, strict=True)]
    tokens = sum(len(turn.masks) for episodes in taught for episode in episodes for turn in episode.turns)
    added = [
        [row for episode in episodes for row in _constraint_rows(episode, tokens)] for episodes in taught
    ]
    return [_by_prefix([*group, *rows]) if rows else group for group, rows in zip(groups, added, strict=True)]


def _constraint_rows(episode: Episode, step_tokens: int) -> list[Row]:
    turns = [turn for turn in episode.turns if turn.masks]
    free = [replace(turn, masks=[]) for turn in turns]
    return [
        ConstraintRow(row.tokens, row.targets, 1 / step_tokens, sign, masks=row.masks)
        for sign, rows in ((1, turn_rows(free)), (-1, turn_rows(turns)))
        for row in rows
    ]


def without_favour(groups: Sequence[Group], logprobs: Callable[[list[Group]], list[Floats]]) -> list[Group]:
    """Add the rows under which learning the constraint leaves the odds among a choice's options as they are.

    Where the options have the probability Z together, the constraint's rows raise each in proportion to its
    share, by 1 - Z in all, and so help the favourite. A pull of 1 - Z towards even odds cancels that.
    """
    pairs: list[Group] = [[row for row in group if isinstance(row, ConstraintRow)] for group in groups]
    if not any(_option_rows(pair, 1.0) for pair in pairs):
        return list(groups)
    values, evened = iter(logprobs(list(filter(None, pairs)))), []
    for group, pair in zip(groups, pairs, strict=True):
        found = {
            (row.advantage, tuple(row.tokens[: at + 1])): value
            for row in pair
            for at, value in zip(row.targets, next(values), strict=True)
        }
        choices = []
        for row in pair:
            for at, mask in zip(row.targets, row.masks or (), strict=False):
                path = tuple(row.tokens[: at + 1])
                outside = -math.expm1(min(found[1, path] - found[-1, path], 0))
                choices.append(Row(path, [at], row.weight * outside, masks=[mask]))
        evened.append(_by_prefix([*group, *_option_rows(choices, 1.0)]))
    return evened


def _by_prefix(rows: Group) -> Group:
    """Sorted, so that rows with a common prefix fall into one micro-batch."""
    return sorted(rows, key=lambda row: list(row.tokens))


def turn_advantages(
    episodes: Sequence[Episode], compare: Callable[[list[float]], list[float]]
) -> dict[int, float]:
    """How far each turn's own reward lies above those of the turns in its state, by the turn's `id`."""
    return {
        id(turn): advantage
        for alike in turns_by_state(episodes)
        for turn, advantage in zip(alike, compare([t.reward or 0.0 for t in alike]), strict=True)
    }


def advantages(rewards: Sequence[float], scale: bool = True, temperature: float | None = None) -> list[float]:
    if is_tied(rewards):
        return [0.0] * len(rewards)
    if temperature:
        # The usual gradient shrinks with the chance of success, so a rare success is learned last or never.
        best = max(rewards)
        weights = [math.exp((reward - best) / temperature) for reward in rewards]
        mean = fmean(weights)
        return [weight / mean - 1 for weight in weights]
    mean, spread = fmean(rewards), stdev(rewards) + 1e-4 if scale else 1.0
    return [(reward - mean) / spread for reward in rewards]


class GrpoStage(TrainStage[GrpoOptions]):
    name, method = "grpo", Grpo
    _from_base = False

    def fit_options(self, examples: Sequence[Example]) -> GrpoOptions:
        """A small base model needs large steps, which would undo what an adapter already knows."""
        if self.options.has_rate or not self._from_base or self.context.backend().hosted:
            return self.options
        if find_model(self.context.model_name()).width > WIDEST_SMALL_MODEL:
            return self.options
        rate = fitting_rate(SMALL_MODEL_RATE, self.context)
        log.info(f"Chosen for a small model that starts from its base: lr {rate:g}.")
        return self.options.model_copy(update={"lr": rate})

    def examples_in_a_step(self, options: GrpoOptions) -> int:
        return options.batch_size * options.group_size

    def check(self, run: Run, name: str) -> None:
        self._from_base = (self.options.start or run.planned_adapters(before=name) or "base") == "base"
        super().check(run, name)
        if self.context.settings.constraint != "auto":
            obeyed(self._tuned.constraint, self.context, training=True)
        if self.options.validate_every and not self.options.safeguard and run.job.rewards.is_pairwise:
            raise InputError("A ranking reward validates against the stage's start. Leave safeguard on.")
        examples, allowed = self.gather(run)[0], self.options.max_ungraded
        check_prompt_lengths(self.context.template(), examples, self._system_prompt, allowed)
        try_rewards(run.job, examples)

    def gather(self, run: Run, split: Split = "train") -> Gathered:
        run.job.prepare()
        return self.sample(run.job, split), {}


def exploration_weight(weight: float, step: int, steps: int) -> float:
    """The whole weight for the first half of the run, then less and less of it."""
    return weight * min(1.0, 2 * (1 - step / steps))


def with_options(groups: Sequence[Group], pull: float) -> list[Group]:
    """Add a row for each option of each choice, whose gradient is that of cross-entropy to even odds.

    The pull of an entropy bonus vanishes with an option's probability. This pull does not.
    """
    return [_by_prefix([*rows, *_option_rows(rows, pull)]) for rows in groups]


def check_choices(groups: Sequence[Group]) -> None:
    if any(groups) and not any(_option_rows(group, 1.0) for group in groups):
        raise InputError(
            f"train.exploration needs a constraint that leaves at most {MOST_OPTIONS} options at some token. "
            "Give one, such as --constraint choices:A,B, or use train.beta for free text."
        )


def _option_rows(group: Group, pull: float) -> list[Row]:
    choices: dict[tuple[tuple[int, ...], Mask], float] = defaultdict(float)
    for row in group:
        for position, mask in zip(row.targets, row.masks or (), strict=False):
            if mask and len(allowed_tokens(mask)) <= MOST_OPTIONS:
                choices[tuple(row.tokens[:position]), mask] += row.weight
    return [
        Row([*before, token], [len(before)], weight / len(options), pull, masks=[mask])
        for (before, mask), weight in choices.items()
        for options in [allowed_tokens(mask)]
        for token in options
    ]
