"""The episodes that reinforcement learning trains on, and the figures that it logs of them."""

import logging
import textwrap
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

from tunewright.base.episodes import Episode, Example, Score, Turn, replies_in_brief
from tunewright.base.errors import InputError
from tunewright.base.journal import Journal
from tunewright.base.seeds import derive_seed
from tunewright.base.text import as_text
from tunewright.chat.model import ChatModel, Sampling
from tunewright.compute.masks import is_forced
from tunewright.compute.policy import Metrics
from tunewright.play.groups import check_ungraded, failures
from tunewright.play.player import Player
from tunewright.play.rewards import RewardCrash
from tunewright.train.options import GrpoOptions
from tunewright.train.training import Training
from tunewright.train.trouble import new_troubles
from tunewright.tuned.interface import obeyed

log = logging.getLogger(__name__)

Groups = list[list[Episode]]
# A few failures among the first episodes say little about the rate.
FEWEST_EPISODES_JUDGED = 50
REMEDY = "Fix that, or allow more with -o train.max_ungraded."
START_EPISODES = "start.jsonl"
FEWEST_AT_ONCE = 32  # validation episodes
TIE = 1e-9  # sums of weighted parts can differ in their last bits
SAMPLES_SHOWN, SAMPLE_WIDTH = 5, 160


class Rollouts:
    """Plays and grades the episodes of each RL step, for the local loop or for a `StageRunner`."""

    def __init__(self, training: Training, options: GrpoOptions) -> None:
        self.training = training
        self.options = options
        constraint = obeyed(training.constraint, training.job.context, training=True)
        limit = options.max_tokens or training.job.task.max_tokens
        self.sampling = Sampling(limit, options.temperature, constraint=constraint)

    def play(self, step: int, model: ChatModel, adapter: str | None) -> Groups:
        """This process's share of the step's graded groups."""
        seed = derive_seed(self.training.seed, "rollout", step)
        return self.groups(self.player(model, adapter), self.training.batch(step, self.pool()), seed)

    def player(self, model: ChatModel, adapter: str | None) -> Player:
        return Player(self.training.job.task, model, self.sampling, adapter, self.training.system_prompt)

    def pool(self) -> Sequence[Example]:
        """The examples that the next step may draw from."""
        return self.training.job.task.curriculum(self.training.examples, self.training.history)

    def groups(self, player: Player, examples: Sequence[Example], seed: int) -> Groups:
        """A graded group for each example in this process's share."""
        job, world, size = self.training.job, self.training.world, self.options.group_size
        played = job.play(player, world.share(examples), seed, size, keep_tokens=True)
        for group in played if self.options.safeguard else ():
            if rewards := rewards_of(group):
                penalise_crashes(group, min(rewards) - is_tied(rewards))
        return played

    def review(self, step: int, played: Groups, taught: Groups) -> Metrics:
        """The metrics of the groups as first played, and the ties of those that the step learns from.

        Stops the run if too many episodes are ungraded.
        """
        episodes, history = [episode for group in played for episode in group], self.training.history
        graded = [episode for episode in episodes if episode.value is not None]
        if graded and not any(episode.turns for episode in graded):
            raise InputError(
                "The task's episodes hold no reply of the model's own, so it cannot be trained on."
            )
        if causes := failures(episodes):
            causes[causes.most_common(1)[0][0]] += round(sum(s["ungraded"] * s["episodes"] for s in history))
            total = len(episodes) + sum(line["episodes"] for line in history)
            early = step + 1 < self.training.steps and total < FEWEST_EPISODES_JUDGED
            allowed = self.options.max_ungraded * (FEWEST_EPISODES_JUDGED / total if early else 1)
            check_ungraded(causes, total, allowed, "episodes", REMEDY)
        metrics = rollout_metrics(played) | sampling_metrics(episodes)
        metrics["tied"] = fmean(is_tied(rewards_of(group)) for group in taught)
        if rewards := [reward for group in (*played, *taught) for reward in rewards_of(group)]:
            metrics["best_reward"] = max(rewards)
        if self.options.turn_credit and graded:
            tied = fmean(is_tied([turn.reward or 0.0 for turn in alike]) for alike in turns_by_state(graded))
            metrics["tied"] = tied if self.options.turn_credit == 1 else min(tied, metrics["tied"])
        keep_samples(self.training, step, taught)
        for trouble in new_troubles([*history, metrics]):
            log.warning(f"{self.training.name}, step {step + 1}: {trouble}")
        return metrics

    def validate(self, model: ChatModel, adapter: str | None) -> dict[str, Any]:
        """The metrics of greedy episodes on the validation examples, and the reward of each."""
        training, options = self.training, self.options
        player = replace(self.player(model, adapter), sampling=replace(self.sampling, temperature=0.0))
        examples = training.world.share(training.validation_examples)
        # A ranking reward compares with the stage's start, which is kept for a resumed run.
        start, ranks = Journal(training.folder / START_EPISODES), training.job.rewards.is_pairwise
        before = {
            line["example"]["id"]: [Episode.from_json(line)] for line in start.read() if training.history
        }
        baseline = (lambda example: before.get(example.id)) if ranks else None
        width = max(options.batch_size * options.group_size, FEWEST_AT_ONCE)
        played = training.world.join(
            training.job.play(
                player, examples, training.seed, concurrency=width, baseline=baseline, keep_tokens=True
            )
        )
        episodes = [episode for [episode] in played]
        if ranks and not training.history:
            start.replace(episode.to_json() for episode in episodes)
        if options.safeguard:
            penalise_crashes(episodes, min(0, *(episode.value or 0 for episode in episodes)))
        causes = failures(episode for episode in episodes if episode.value is None)
        check_ungraded(causes, len(played), options.max_ungraded, "validation episodes", REMEDY)
        return rollout_metrics(played) | {"rows": {"score": [episode.value for episode in episodes]}}


def penalise_crashes(episodes: Sequence[Episode], reward: float) -> None:
    """Give that reward to each reply that broke a reward function. Left out, it is never unlearned."""
    for episode in episodes:
        if isinstance(episode.score, RewardCrash):
            episode.error, episode.score = episode.score.error, Score(reward)


def rollout_metrics(played: Sequence[Sequence[Episode]]) -> Metrics:
    """Means over the step's episodes: the reward, the rewards' own metrics, and the failures."""
    episodes = [episode for group in played for episode in group]
    columns = defaultdict(list)
    for episode in episodes:
        for name, value in (episode.score.metrics if episode.score else {}).items():
            columns[name].append(value)
    columns.pop("reward", None)
    if rewards := rewards_of(episodes):
        columns["reward"] = rewards
    return {name: fmean(values) for name, values in columns.items()} | {
        "ungraded": fmean(episode.failure is not None for episode in episodes),
        "truncated": fmean(episode.truncated for episode in episodes),
        "episodes": len(episodes),
        "tokens": sum(map(sampled_tokens, episodes)),
    }


def sampling_metrics(episodes: Sequence[Episode]) -> Metrics:
    """How long and how varied the replies are."""
    tokens, turns = (
        sum(map(sampled_tokens, episodes)),
        [turn for episode in episodes for turn in episode.turns],
    )
    replies = Counter(str([m for m in episode.messages if m["role"] == "assistant"]) for episode in episodes)
    several = len({episode.example.id for episode in episodes}) > 1
    metrics = {"same_reply": max(replies.values()) / len(episodes) if several else 0.0}
    if turns:
        metrics["reply_tokens"] = fmean(len(turn.tokens) for turn in turns)
    if tokens and all(turn.logprobs for turn in turns):
        # The mean surprise at the sampled tokens estimates it, with no further pass through the model.
        metrics["entropy"] = -sum(sum(turn.logprobs) for turn in turns) / tokens
    return metrics


def turns_by_state(episodes: Sequence[Episode]) -> list[list[Turn]]:
    """The turns that the task paid for, in the groups within which they are compared."""
    states: dict[Hashable, list[Turn]] = defaultdict(list)
    for turn in (turn for episode in episodes for turn in episode.turns if turn.reward is not None):
        states[tuple(turn.prompt) if turn.state is None else turn.state].append(turn)
    if episodes and not states:
        raise InputError(
            "The task pays no single turn, so train.turn_credit has nothing to go by. Leave it out, or call "
            "chat.reward_turn in the task's `play`."
        )
    return list(states.values())


def rewards_of(episodes: Sequence[Episode]) -> list[float]:
    return [episode.value for episode in episodes if episode.value is not None]


def is_tied(rewards: Sequence[float]) -> bool:
    return len(rewards) < 2 or max(rewards) - min(rewards) < TIE


def sampled_tokens(episode: Episode) -> int:
    """The tokens that the model chose. One that a constraint forced counts in no normaliser."""
    return sum(len(turn.tokens) - sum(map(is_forced, turn.masks)) for turn in episode.turns)


def keep_samples(training: Training, step: int, played: Sequence[Sequence[Episode]]) -> None:
    """Keep the best and the worst episode of the group whose rewards differ most, and show some."""
    ranked = [
        sorted((e for e in group if e.value is not None), key=lambda e: e.value or 0) for group in played
    ]
    if not any(ranked):
        return
    group = max(filter(None, ranked), key=lambda group: (group[-1].value or 0) - (group[0].value or 0))
    best, worst = group[-1], group[0]
    training.log_samples({"best": best.to_json(), "worst": worst.to_json()})
    if step % max(training.steps // SAMPLES_SHOWN, SAMPLES_SHOWN) == 0:
        asked = (
            as_text(best.example.messages[-1].get("content")) if best.example.messages else best.example.id
        )
        lines = [f"step {step + 1}: {asked}"]
        lines += [
            f"{name} ({e.value:.3g}): {replies_in_brief(e)}" for name, e in (("best", best), ("worst", worst))
        ]
        log.info(f"{training.name}, " + "\n  ".join(textwrap.shorten(line, SAMPLE_WIDTH) for line in lines))
