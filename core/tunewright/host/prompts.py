"""Finding prompts that are too long for the model, before any weights load."""

import json
import logging
from collections.abc import Sequence

from tunewright.base.episodes import Example
from tunewright.base.errors import InputError
from tunewright.chat.chat import with_system_prompt
from tunewright.chat.template import Template

log = logging.getLogger(__name__)

MOST_TEMPLATE_TOKENS = 1024  # what a chat template adds to a conversation
MOST_BYTES_A_TOKEN = 200


def check_prompt_lengths(
    template: Template, examples: Sequence[Example], system_prompt: str | None, allowed: float
) -> None:
    """Refuse examples whose prompts leave no room to reply, if they are more than the `allowed` share."""
    long = [e for e in examples if e.messages and _is_too_long(template, e, system_prompt)]
    if not long:
        return
    found = (
        f"{len(long):,} of {len(examples):,} prompts are too long for the model, which reads "
        f"{template.context_length:,} tokens. The first is {long[0].id}."
    )
    if len(long) > allowed * len(examples) + 1e-9 or len(long) == len(examples):
        raise InputError(f"{found} Shorten or remove them, or pick a model with a longer context.")
    log.warning(f"{found} Their episodes will be ungraded.")


def _is_too_long(template: Template, example: Example, system_prompt: str | None) -> bool:
    """Most prompts are settled by their size, since tokenising a whole file takes long."""
    messages, limit = with_system_prompt(example.messages, system_prompt), template.context_length
    size = len(json.dumps([messages, example.tools], default=str))
    if 2 * size + MOST_TEMPLATE_TOKENS < limit:
        return False
    return size > MOST_BYTES_A_TOKEN * limit or len(template.prompt(messages, example.tools)[0]) >= limit
