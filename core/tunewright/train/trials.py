"""Trials before training: whether the model can learn to stop, and whether the rewards work."""

import logging
from collections.abc import Sequence

import numpy as np

from tunewright.base.episodes import Episode, Example
from tunewright.base.errors import InputError
from tunewright.chat.local import LocalModel
from tunewright.compute.policy import Row
from tunewright.host.job import Job
from tunewright.play.function_reward import FunctionReward
from tunewright.play.rewards import NOT_APPLICABLE
from tunewright.train.microbatch import batched_logprobs

log = logging.getLogger(__name__)

OPENINGS = ("Hello", "12 +", "The end.")
MOST_SPARES = 6
TOKEN_BUDGET = 128  # the probes are a few tokens each
ALIKE = 0.02  # nats
EXAMPLES_TRIED = 3
ANY_REPLY = {"role": "assistant", "content": "The answer is 1."}


def end_token_problem(model: LocalModel) -> str | None:
    """Why the model cannot learn to stop, or None if it can.

    Some base models ship a chat template whose end token they never saw. Its output weights then equal those
    of other unused tokens, and an adapter, which leaves those weights alone, cannot tell them apart.
    """
    template, end = model.template, model.template.end_of_turn
    if end in (template.tokenizer.eos_token_id, *template.eos_tokens):
        return None
    added = template.tokenizer.added_tokens_decoder
    spares = sorted(added.keys() - {end}, key=lambda token: abs(token - end))[:MOST_SPARES]
    prompts = map(template.encode, OPENINGS)
    groups = [[Row([*prompt, token], [len(prompt)]) for token in (end, *spares)] for prompt in prompts]
    values = batched_logprobs(model.policy, groups, None, 1.0, TOKEN_BUDGET)
    logprobs = np.concatenate(values).reshape(len(groups), -1)
    if not (abs(logprobs[:, 1:] - logprobs[:, :1]) < ALIKE).all(axis=0).any():
        return None
    return (
        f"This model was never trained on {template.decode([end])}, which ends a turn in its chat template, "
        "so an adapter cannot teach it to stop. Use its instruction-tuned version with --model."
    )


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
