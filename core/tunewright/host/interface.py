"""An adapter carries its interface. Every command that takes an adapter applies it through this module."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tunewright.adapters.adapter import Adapter
from tunewright.base.episodes import Example
from tunewright.base.errors import InputError
from tunewright.base.seeds import seeded_sample
from tunewright.base.settings import Settings
from tunewright.chat.constraints import ConstraintSetting, read_constraint
from tunewright.host.context import Context
from tunewright.play.task import Task

log = logging.getLogger(__name__)
EXAMPLES_ASKED = 200


@dataclass(frozen=True)
class Interface:
    """How a model is spoken to."""

    system_prompt: str | None = None  # takes the place of the examples' own; None leaves them as they are
    constraint: ConstraintSetting = "auto"


def recorded_interface(adapter: Adapter) -> Interface:
    """The system prompt that all of the adapter's training examples had, and its constraint."""
    record = adapter.record
    return Interface(record.system_prompt, read_constraint(record.constraint))


def apply_interface(
    adapter: Adapter | None,
    settings: Settings,
    examples: Sequence[Example] = (),
    others: Iterable[Adapter] = (),
    name: str = "The adapter",
) -> Interface:
    """How to speak to `adapter`: as it was trained, but for what the settings override, which is reported.

    Examples keep a system prompt of their own, unless it is that of one of the `others` being compared.
    """
    asked = Interface(settings.system_prompt, read_constraint(settings.constraint, settings.locate))
    if adapter is None:
        return asked
    own, trained = recorded_interface(adapter), adapter.record.settings
    known = {None, own.system_prompt, *(recorded_interface(other).system_prompt for other in others)}
    prompt = own.system_prompt
    if asked.system_prompt is not None:
        prompt = asked.system_prompt
        if not adapter.record.is_empty and prompt != own.system_prompt:
            log.warning(f"{name} gets the system prompt that you gave, not the one that it was trained with.")
    elif prompt and not trained.get("system_prompt") and not set(map(opening_prompt, examples)) <= known:
        prompt = None
        log.warning(f"{name} gets the examples' own system prompt, not the one that it was trained with.")
    if asked.constraint != "auto":
        if own.constraint not in ("auto", asked.constraint):
            log.warning(f"{name} answers under --constraint, not as it was trained to.")
        return Interface(prompt, asked.constraint)
    return Interface(prompt, own.constraint if settings.task in (None, trained.get("task")) else "auto")


def opening_prompt(example: Example) -> str | None:
    """The example's own system prompt."""
    return next((str(m["content"]) for m in example.messages[:1] if m["role"] == "system"), None)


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
        said = "This backend cannot obey the constraint here, so every model runs without it."
        context.shared(("said", said), lambda: log.warning(said))
    return None
