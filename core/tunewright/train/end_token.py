"""Whether a model can learn to end its turn."""

import numpy as np

from tunewright.chat.local import LocalModel
from tunewright.compute.policy import Row
from tunewright.train.microbatch import batched_logprobs

OPENINGS = ("Hello", "12 +", "The end.")
MOST_SPARES = 6
TOKEN_BUDGET = 128  # the probes are a few tokens each
ALIKE = 0.02  # nats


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
