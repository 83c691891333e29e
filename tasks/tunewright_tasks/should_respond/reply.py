"""Writing and reading the reply, a <response> block that holds an <action>."""

import re
from collections.abc import Mapping

from tunewright.base.text import split_thought

RESPOND, IGNORE, STOP = ACTIONS = ("RESPOND", "IGNORE", "STOP")
END = "</response>"

BLOCK = re.compile(r"<response>(.*?)</response>", re.DOTALL)
ELEMENT = re.compile(r"<(\w+)>(.*?)</\1>", re.DOTALL)


def write_reply(action: str) -> str:
    return f"<response><action>{action}</action>{END}"


def read_fields(reply: str) -> dict[str, str]:
    """The direct children of the first <response>, as elizaOS reads them, or else the bare elements."""
    block = BLOCK.search(reply)
    return {name: text.strip() for name, text in ELEMENT.findall(block[1] if block else reply)}


def known_action(word: str, aliases: Mapping[str, str] | None = None) -> str | None:
    word = word.strip().upper()
    meanings = {alias.upper(): action for alias, action in (aliases or {}).items()}
    return word if word in ACTIONS else meanings.get(word)


def read_action(reply: str, aliases: Mapping[str, str] | None = None) -> str | None:
    """RESPOND, IGNORE or STOP. None for a missing or unknown action, which is not the same as IGNORE."""
    return known_action(read_fields(split_thought(reply)[1]).get("action", ""), aliases)


def has_block(reply: str) -> bool:
    return BLOCK.search(reply) is not None
