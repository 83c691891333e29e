"""The arguments that a chat template gets where the user sets none."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime

from tunewright.adapters.adapter import Adapter
from tunewright.base.episodes import Example
from tunewright.base.settings import Settings
from tunewright.chat.arguments import DATE, THINKING
from tunewright.chat.template import Template
from tunewright.chat.thoughts import thought_and_answer
from tunewright.play.task import Task

log = logging.getLogger(__name__)

SHORT_REPLY = 256  # tokens, which leave no room to reason


@dataclass
class TemplateDefaults:
    day: str = field(default_factory=lambda: datetime.now(UTC).date().isoformat())
    start: Adapter | None = None  # the adapter that training goes on from
    thinks: Callable[[], bool | None] | None = None  # what suits the task, asked only if it matters

    def apply(self, template: Template, settings: Settings, is_base: bool) -> Template:
        asked = settings.template_overrides()
        if self.start and is_base:
            return template.of_adapter(self.start, asked)
        arguments = {DATE: self.day, **asked}
        undecided = settings.thinking == "auto" and THINKING not in asked and is_base
        if undecided and self.thinks and template.can_think and (thinks := self.thinks()) is not None:
            arguments[THINKING] = thinks
            log.info(
                f"Thinking is {'on' if thinks else 'off'} for the base model, to suit the task's answers."
            )
        template = template.with_arguments(arguments)
        for name in sorted(settings.template_arguments.keys() - template.arguments.keys()) if is_base else ():
            log.warning(f"The model's chat template has no argument '{name}', so that changes nothing.")
        return template


def suits_thinking(task: Task, examples: Sequence[Example]) -> bool | None:
    """True if the task's answers show reasoning, False if they do not or must be short, and else None."""
    shown = (demonstration.messages for example in examples if (demonstration := task.demonstration(example)))
    replies = [message for messages in shown for message in messages if message["role"] == "assistant"]
    if any(thought_and_answer(reply)[0] for reply in replies):
        return True
    return False if replies or task.max_tokens <= SHORT_REPLY else None
