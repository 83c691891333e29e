"""The prompts of a running elizaOS agent: writing one from a template, and finding the chat in one."""

import json
import random
import re
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tunewright import InputError, derive_seed
from tunewright.data.text import read_text
from tunewright_tasks.should_respond.conversation import Conversation, Line

VARIABLE = re.compile(r"\{\{\{?\s*(.*?)\s*\}?\}\}")
HISTORY_VARIABLES = ("providers", "recentMessages")

# Each pattern matches from the start of a message up to its text. Rooms that are threads list "posts".
MESSAGE = re.compile(r"^\d\d?:\d\d \([^)\n]*\) \[[^\]\n]*\] (?:(?!\()(?P<speaker>[^\n]+?):(?: |$))?", re.M)
POST = re.compile(r"^Name: (?P<speaker>.+?) \(@.* EntityID:.*\)\n(?:[\w ]+: .*\n){2,4}Text:\n", re.M)
NO_TEXT = ("", "undefined")  # a post without a text shows JavaScript's word for nothing
# What elizaOS writes under a message, and nobody said.
ASIDE = re.compile(r"^ ?\(([^\n]+'s (internal thought|actions)|Attachments): .*", re.M | re.S)
HISTORY_END = re.compile(
    r"\n\n# (Received Message|Recent Action Executions)\n|\n</providers>|\n\nYou are .*\.\s*\Z"
)
RECEIVED = re.compile(r"\n# Received Message\n([^\n]+?): (.*?)\s+# Focus your response\n", re.S)
# Where elizaOS's own template names the agent, and where the one in examples/elizaos does.
AGENT = re.compile(r"\A<task>Decide on behalf of (.+?) whether they|^You are (.+)\.\s*\Z", re.M)
# The plugin in examples/elizaos adds this line, since no template has a place for aliases.
ALIASES = re.compile(r'\nAlso called: (\[".*"\])\s*\Z')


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


def is_live_prompt(prompt: str) -> bool:
    """Whether `prompt` holds messages as elizaOS lists them."""
    return bool(_find_history(prompt))


def find_conversation(prompt: str, agent: str | None = None) -> Conversation | None:
    """The chat inside a live prompt. None if it holds none, or if neither it nor `agent` names the agent."""
    prompt, aliases = _split_aliases(prompt.replace("\r\n", "\n"))
    if named := AGENT.search(prompt):
        agent = named[1] or named[2]
    history = _find_history(prompt)
    if not agent or not history:
        return None
    if received := RECEIVED.search(prompt):
        history = _ending_with(history, _line(*received.groups()))
    return Conversation(agent, history, aliases)


def _split_aliases(prompt: str) -> tuple[str, Sequence[str]]:
    if found := ALIASES.search(prompt):
        try:
            names: list[Any] = json.loads(found[1])
        except ValueError:
            return prompt, ()
        return prompt[: found.start()], [str(name) for name in names]
    return prompt, ()


def _find_history(prompt: str) -> list[Line]:
    # The first message decides the layout, since a later one may quote the other.
    firsts = [first for layout in (MESSAGE, POST) if (first := layout.search(prompt))]
    if not firsts:
        return []
    starts = list(min(firsts, key=re.Match.start).re.finditer(prompt))
    ends = [*(start.start() for start in starts[1:]), _history_end(prompt, starts[-1].end())]
    lines = [
        _line(start["speaker"], ASIDE.sub("", prompt[start.end() : end]))
        for start, end in zip(starts, ends, strict=True)
        if start["speaker"]  # without one, it records that the agent stayed silent
    ]
    return [line for line in lines if line.text not in NO_TEXT]


def _history_end(prompt: str, start: int) -> int:
    """Where the last message ends. In a template that is not known here, that is the next blank line."""
    end = HISTORY_END.search(prompt, start) or re.compile(r"\n\n").search(prompt, start)
    return end.start() if end else len(prompt)


def _ending_with(history: list[Line], received: Line) -> list[Line]:
    """In a busy room, the list may already hold messages that came after the one to decide on."""
    places = [place for place, line in enumerate(history) if line == received]
    return history[: places[-1] + 1] if places else [*history, received]


def _line(speaker: str, text: str) -> Line:
    return Line(speaker, " ".join(text.split()))
