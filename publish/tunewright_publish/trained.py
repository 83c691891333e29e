"""What an adapter's record tells about the prompts that it expects."""

import logging

from tunewright import Context, Example, Job, Message, Registry, Settings, TunewrightError
from tunewright.adapters.adapter import Adapter
from tunewright.base.options import parse_options
from tunewright.tuned.settings import trained_settings

log = logging.getLogger(__name__)


def system_prompt(adapter: Adapter) -> str | None:
    """The system prompt that all of its training examples opened with."""
    return adapter.record.system_prompt


def task_examples(source: str, count: int, registry: Registry | None) -> list[Example]:
    """Training examples of the adapter's task, or none where that task or its data is not here."""
    try:
        settings = parse_options(Settings, trained_settings(source, {}), source)
        with Context(settings, registry) as context:
            return Job(context).examples("train", count)
    except (TunewrightError, OSError) as error:
        log.debug(f"The task of {source} is not at hand: {error}")
        return []


def asked(source: str, text: str, registry: Registry | None) -> list[Message]:
    """The messages that the adapter's task makes of a text."""
    try:
        settings = parse_options(Settings, trained_settings(source, {}), source)
        with Context(settings, registry) as context:
            return list(Job(context).task.ask(text).messages)
    except (TunewrightError, OSError):
        return [{"role": "user", "content": text}]
