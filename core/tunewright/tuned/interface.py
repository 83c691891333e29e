"""How a model is spoken to: the constraint that applies, a chat as its task poses it, and long prompts."""

import json
import logging
from collections.abc import Sequence
from contextlib import suppress

from tunewright.base.episodes import Example, Message
from tunewright.base.errors import InputError
from tunewright.base.seeds import seeded_sample
from tunewright.chat.chat import system_texts, with_system_prompt
from tunewright.chat.constraints import ConstraintSetting
from tunewright.chat.openai import normalize
from tunewright.chat.template import Template
from tunewright.host.context import Context
from tunewright.host.job import EXAMPLES_ASKED
from tunewright.play.task import Task

log = logging.getLogger(__name__)

MOST_TEMPLATE_TOKENS = 1024  # what a chat template adds to a conversation
MOST_BYTES_A_TOKEN = 200
PROBE = "PROBE"


def has_fixed_prompt(examples: Sequence[Example], replacement: str | None) -> bool:
    """Whether all examples open with the same system prompt, or with none, and have no further one."""
    chats = [with_system_prompt(example.messages, replacement) for example in examples]
    # An example without messages is opened by its task, perhaps with a system prompt.
    plain = all(e.messages for e in examples) and not any(system_texts(chat[1:]) for chat in chats)
    return plain and len({tuple(system_texts(chat[:1])) for chat in chats}) == 1


def poses_requests(task: Task) -> bool:
    """Whether the task makes more of a request than the user's own words and a system prompt."""
    own_ways = type(task).ask_row is not Task.ask_row or _rewrites(task)
    return own_ways or _wording(task) != ("", "")


def posed_chat(task: Task, messages: Sequence[Message]) -> Sequence[Message]:
    """A conversation as the task poses its own. A lone question gets its wording, if it lacks that."""
    if _rewrites(task):
        return task.rewrite_request(messages) or messages
    *opening, last = messages
    if last["role"] != "user" or len(system_texts(opening)) < len(opening) or not (wording := _wording(task)):
        return messages
    text = normalize(last)["content"]
    if text.startswith(wording[0]) and text.endswith(wording[1]):
        return messages
    return [*opening, *task.ask(text).messages[-1:]]


def _rewrites(task: Task) -> bool:
    return type(task).rewrite_request is not Task.rewrite_request


def _wording(task: Task) -> tuple[str, str] | None:
    """What `ask` writes before and after a text, or None if it does more than that."""
    with suppress(Exception):  # a task need not accept every text
        [message] = with_system_prompt(task.ask(PROBE).messages, None, alone=True)
        before, after = message["content"].split(PROBE)
        return before, after
    return None


def settled(constraint: ConstraintSetting, task: Task, examples: Sequence[Example]) -> ConstraintSetting:
    """In place of "auto", the constraint that the task gives all of these examples, if there is one."""
    if constraint != "auto":
        return constraint
    given = {task.constraint(example) for example in seeded_sample(examples, EXAMPLES_ASKED, 0)}
    return (given.pop() or "auto") if len(given) == 1 else "auto"


def obeyed(constraint: ConstraintSetting, context: Context, training: bool = False) -> ConstraintSetting:
    """Announce the constraint, or drop it if the backend cannot obey it. The user's is never dropped."""
    backend, given = context.backend(), context.settings.constraint != "auto"
    if getattr(backend, "obeys_constraints", False) and not (training and hasattr(backend, "run_stage")):
        if constraint not in (None, "auto") and not given:
            said = f"Every reply is constrained to be {constraint}. To drop that, add --constraint none."
            context.shared(("said", said), lambda: log.info(said))
        return constraint
    if constraint is not None and given:
        raise InputError(
            "This backend cannot obey a constraint here. Drop it, or use --backend torch or mlx."
        )
    if constraint not in (None, "auto"):
        where = "GRPO samples" if training else "every model runs"
        said = f"This backend cannot obey the constraint here, so {where} without it."
        context.shared(("said", said), lambda: log.warning(said))
    return None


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
    log.warning(f"{found} They get no reply, and an evaluation counts them as wrong.")


def _is_too_long(template: Template, example: Example, system_prompt: str | None) -> bool:
    """Most prompts are settled by their size, since tokenising a whole file takes long."""
    messages, limit = with_system_prompt(example.messages, system_prompt), template.context_length
    size = len(json.dumps([messages, example.tools], default=str))
    if 2 * size + MOST_TEMPLATE_TOKENS < limit:
        return False
    return size > MOST_BYTES_A_TOKEN * limit or len(template.prompt(messages, example.tools)[0]) >= limit
