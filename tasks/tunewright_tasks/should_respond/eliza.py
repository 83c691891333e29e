"""Filling an elizaOS template with a chat, as a running agent would."""

import random
import re
import uuid
from pathlib import Path

from tunewright import InputError, derive_seed
from tunewright.data.text import read_text
from tunewright_tasks.should_respond.conversation import Conversation

VARIABLE = re.compile(r"\{\{\{?\s*(.*?)\s*\}?\}\}")
HISTORY_VARIABLES = ("providers", "recentMessages")


def read_template(path: Path) -> str:
    """The text of a template that needs nothing but the agent's name and the messages."""
    template = read_text(path)
    used = set(VARIABLE.findall(template))
    for name in sorted(used - {"agentName", *HISTORY_VARIABLES}):
        raise InputError(
            f"{path} uses {{{{{name}}}}}, which only a running elizaOS can fill. "
            "Write its text out, and keep only {{agentName}} and {{providers}}."
        )
    if not used & set(HISTORY_VARIABLES):
        raise InputError(f"{path} has no place for the messages. Add {{{{providers}}}} to it.")
    return template


def fill_template(template: str, chat: Conversation) -> str:
    """The prompt that elizaOS would make of `template` for this chat."""
    values = {"agentName": chat.agent} | dict.fromkeys(HISTORY_VARIABLES, live_history(chat))
    return VARIABLE.sub(lambda match: values.get(match[1], match[0]), template)


def live_history(chat: Conversation) -> str:
    """The messages as a running agent sees them. The times and ids are made up, the same on every call."""
    # Seeded without the names, so that renaming everyone changes nothing else.
    rng = random.Random(derive_seed("live", [re.sub(r"[\w\s]+", "_", text) for _, text in chat.history]))
    speakers = dict.fromkeys(line.speaker for line in chat.history)
    ids = {speaker: uuid.UUID(int=rng.getrandbits(128), version=4) for speaker in speakers}
    now, ago, lines = rng.randrange(24 * 60), 0, []
    for speaker, text in reversed(chat.history):
        hour, minute = divmod((now - ago) % (24 * 60), 60)
        when = f"{ago} minute{'s' * (ago > 1)} ago" if ago else "just now"
        lines.append(" ".join(f"{hour:02}:{minute:02} ({when}) [{ids[speaker]}] {speaker}: {text}".split()))
        ago += rng.choice((0, 0, 1, 1, 2, 5))
    return "\n".join(["# Conversation Messages", *reversed(lines)])
