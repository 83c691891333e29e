"""Reading and writing the reply, and checking the two row formats: native and elizaOS."""

import re
from collections.abc import Mapping
from typing import Any

from tunewright import Message
from tunewright.base.text import split_thought
from tunewright.data.rows import BadRow
from tunewright_tasks.should_respond.conversation import Conversation

RESPOND, IGNORE, STOP = ACTIONS = ("RESPOND", "IGNORE", "STOP")
END = "</response>"

BLOCK = re.compile(r"<response>(.*?)</response>", re.DOTALL)
ELEMENT = re.compile(r"<(\w+)>(.*?)</\1>", re.DOTALL)

CHOICES = f"Use {', '.join(ACTIONS)}, or declare the word in the option action_aliases."
UNLABELLED = "Add it, let `tunewright data label` do so, or name a --judge to grade such rows."
LINE = 'Write each message as {"speaker": "Ann", "text": "hello"}.'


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


def native_row(
    row: Mapping[str, Any], action_aliases: Mapping[str, str], needs_label: bool = True
) -> dict[str, Any]:
    """`row`, checked, with its action in the standard spelling."""
    read_conversation(row)
    return {**row, "action": _label(row, action_aliases, needs_label)}


def is_eliza_row(row: Mapping[str, Any]) -> bool:
    """Whether the row holds a finished prompt, and not a chat to make one from."""
    return row.get("messages") is not None and row.get("history") is None


def read_conversation(row: Mapping[str, Any]) -> Conversation:
    if "agent" not in row and "history" not in row:
        remedy = 'Give "agent", "history" and "action", or the "messages" of an elizaOS row.'
        raise BadRow(None, "this is not a should-respond row", remedy)
    if not _is_name(row.get("agent")):
        raise BadRow("agent", "the agent has no name", "Give its name as text.")
    aliases = row.get("aliases") or []
    if not isinstance(aliases, list) or not all(map(_is_name, aliases)):
        raise BadRow("aliases", "it is not a list of names", 'Write it as ["Liz"], or leave it out.')
    history = row.get("history")
    if not isinstance(history, list) or not history:
        raise BadRow("history", "it is not a list of messages", LINE)
    for number, line in enumerate(history, 1):
        if not (
            isinstance(line, dict) and _is_name(line.get("speaker")) and isinstance(line.get("text"), str)
        ):
            raise BadRow("history", f"message {number} lacks a speaker or a text", LINE)
    return Conversation.from_row(row)


def eliza_row(
    row: Mapping[str, Any], action_aliases: Mapping[str, str], needs_label: bool = True
) -> tuple[list[Message], str | None]:
    """The prompt, untouched, and the label: that of the answer or, without an answer, the row's `action`."""
    prompt, messages = eliza_prompt(row), row["messages"]
    if len(prompt) == len(messages):
        return prompt, _label(row, action_aliases, needs_label)
    word = read_fields(messages[-1]["content"]).get("action")
    if word is None:
        raise BadRow("messages", "the answer holds no <action>", "Add one, such as <action>IGNORE</action>.")
    action = known_action(word, action_aliases)
    if action is None:
        raise BadRow("messages", f"the action {word!r} is not a label", CHOICES)
    return prompt, action


def eliza_prompt(row: Mapping[str, Any]) -> list[Message]:
    """The messages of an elizaOS row, without the answer if it has one."""
    messages = row["messages"]
    shaped = isinstance(messages, list) and all(
        isinstance(message, dict) and isinstance(message.get("content"), str) for message in messages
    )
    prompt = messages[:-1] if shaped and messages and messages[-1].get("role") == "assistant" else messages
    if not shaped or not prompt or prompt[-1].get("role") != "user":
        remedy = "End it with the prompt as a user message and the answer as an assistant message."
        raise BadRow("messages", "it is not a prompt and its answer", remedy)
    return [{"role": m.get("role", "user"), "content": m["content"]} for m in prompt]


def _label(row: Mapping[str, Any], action_aliases: Mapping[str, str], needs_label: bool) -> str | None:
    if row.get("action") is None or not str(row["action"]).strip():
        if needs_label:
            raise BadRow("action", "the label is missing", UNLABELLED)
        return None
    action = known_action(str(row["action"]), action_aliases)
    if action is None:
        raise BadRow("action", f"{row['action']!r} is not a label", CHOICES)
    return action


def _is_name(value: Any) -> bool:
    return isinstance(value, str) and bool(value.strip(" \t\r\n@"))
