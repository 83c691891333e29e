"""Trying the user's reward functions before any weights are loaded."""

import logging
from collections.abc import Sequence

from tunewright.base.episodes import Episode, Example
from tunewright.base.errors import InputError
from tunewright.host.job import Job
from tunewright.play.function_reward import FunctionReward
from tunewright.play.rewards import NOT_APPLICABLE

log = logging.getLogger(__name__)

EXAMPLES_TRIED = 3
ANY_REPLY = {"role": "assistant", "content": "The answer is 1."}


def try_rewards(job: Job, examples: Sequence[Example]) -> None:
    """A function that fails on the right answers is an error. On made-up ones it may have its reasons."""
    tried = examples[:EXAMPLES_TRIED]
    answers = [job.task.demonstration(example) for example in tried]
    episodes = [
        Episode(example, list(answer.messages) if answer else [*example.messages, ANY_REPLY])
        for example, answer in zip(tried, answers, strict=True)
    ]
    for part in job.rewards.parts:
        # Only playing shows what a whole episode holds.
        if not isinstance(reward := part.reward, FunctionReward) or reward.reads_the_episode:
            continue
        scores = [job.context.wait(reward([episode]))[0] for episode in episodes]
        if all(score.error and score is not NOT_APPLICABLE for score in scores):
            problem = f"On {len(tried)} trial replies, {scores[0].error}."
            if reward.style == "trl":
                problem += f" If it expects texts, not messages, add -o reward.{part.name}.style=trl-text."
            if all(answers):
                raise InputError(f"{problem} Those were the examples' own answers, so fix the reward.")
            log.warning(problem)
