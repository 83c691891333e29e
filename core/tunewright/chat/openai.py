"""The one parser of OpenAI-style messages, whether they come from a file, a task, a model or a client."""

import json
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any, TypeGuard

from tunewright.base.episodes import Message
from tunewright.base.errors import InputError, suggest
from tunewright.base.text import as_text

ROLES = {role: role for role in ("system", "user", "assistant", "tool")}
ROLES |= {"developer": "system", "function": "tool"}
TEXT_PARTS = ("text", "input_text", "output_text")
MEDIA_PARTS = ("image", "image_url", "input_audio", "audio", "video", "file")
Decode = Callable[[str], Any]  # turns JSON text into a value


class BadMessage(InputError):
    """Raised for a message that cannot be read.

    A reader of files adds the row and the field to `problem` and `remedy`.
    """

    def __init__(self, problem: str, remedy: str) -> None:
        super().__init__(f"A message cannot be used: {problem}. {remedy}")
        self.problem, self.remedy = problem, remedy


def normalize(message: Message, decode: Decode = json.loads, unnamed: str = "call_0") -> Message:
    """A copy whose content is text, and whose calls, if any, have objects as arguments.

    Reasoning and calls among content parts move to their own fields. A call without an id gets `unnamed`.
    """
    role, content = message.get("role"), message.get("content")
    if role not in ROLES:
        raise BadMessage(f"the role {role!r} is unknown", suggest(str(role), ROLES))
    plain = {key: value for key, value in message.items() if value is not None and key != "tool_calls"}
    calls, texts = list(message.get("tool_calls") or ()), []
    for part in content if has_parts(content) else ["" if content is None else as_text(content)]:
        kind = str(part.get("type")) if isinstance(part, dict) else "text"
        value = part.get("text", part.get("value", part.get(kind))) if isinstance(part, dict) else part
        if kind in TEXT_PARTS and isinstance(value, str):
            texts.append(value)
        elif kind in ("reasoning", "thinking") and isinstance(value, str):
            plain["reasoning_content"] = plain.get("reasoning_content", "") + value
        elif kind in ("tool_call", "tool_use"):
            found = decode(value) if isinstance(value, str) else value or part
            calls += found if isinstance(found, list) else [found]
        else:
            raise BadMessage(f"a part of the type {kind!r} holds no text", "Only text is supported.")
    plain |= {"role": ROLES[role], "content": "".join(texts)}
    return plain | ({"tool_calls": [_call(call, decode, unnamed) for call in calls]} if calls else {})


def calls_of(message: Message) -> list[tuple[str, dict[str, Any]]]:
    """The calls of a normalised message."""
    return [(c["function"]["name"], c["function"]["arguments"]) for c in message.get("tool_calls", ())]


def has_parts(content: Any) -> TypeGuard[list[Any]]:
    """Whether `content` is a list of content parts. A tool's result may be any other JSON value."""
    kinds = (*TEXT_PARTS, *MEDIA_PARTS, "reasoning", "thinking", "tool_call", "tool_use")
    return isinstance(content, list) and any(isinstance(p, dict) and p.get("type") in kinds for p in content)


def normalize_tools(tools: Iterable[Any]) -> list[dict[str, Any]]:
    """Tool schemas in OpenAI's wrapper, which some sources leave out."""
    return [{"type": "function", "function": _function(tool, "tool", "parameters")} for tool in tools]


def _function(entry: Any, what: str, member: str) -> dict[str, Any]:
    function = entry.get("function", entry) if isinstance(entry, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise BadMessage(f"a {what} has no name", f'Write it as {{"name": ..., "{member}": {{...}}}}.')
    return {key: value for key, value in function.items() if key != "type"}


def _call(entry: Any, decode: Decode, unnamed: str) -> dict[str, Any]:
    function = _function(entry, "call", "arguments")
    arguments: Any = next((function[k] for k in ("arguments", "parameters", "input") if function.get(k)), {})
    with suppress(ValueError):
        while isinstance(arguments, str):  # some exports encode them twice
            arguments = decode(arguments)
    if not isinstance(arguments, dict):
        raise BadMessage("a tool call's arguments are not a JSON object", 'Write them as {"name": value}.')
    function = {"name": function["name"], "arguments": arguments}
    return {"id": entry.get("id") or unnamed, "type": "function", "function": function}


def plain_message(message: Message) -> Message:
    """A message with only its role and its text, which every provider takes."""
    plain = normalize(message)
    return {"role": plain["role"], "content": plain["content"]}
