"""The ways in which models write tool calls. What is not a well-formed call stays in the text."""

import ast
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

Tools = Sequence[Mapping[str, Any]]  # OpenAI-style schemas
Call = tuple[str, dict[str, Any]]  # a tool's name and its arguments

# Small models often break a line inside a string, which strict JSON forbids.
DECODER = json.JSONDecoder(strict=False)


@dataclass(frozen=True)
class CallStyle:
    name: str
    read: Callable[[str, Tools], tuple[str, list[Call]]]  # the text without its calls, and the calls
    write: Callable[[Call], str] | None = None  # for the messages that a template cannot show whole


def tool_call(name: str, arguments: Mapping[str, Any], call_id: str = "call_0") -> dict[str, Any]:
    """Build one entry for the `tool_calls` of an assistant message."""
    function = {"name": name, "arguments": to_json(arguments)}
    return {"id": call_id, "type": "function", "function": function}


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _as_call(value: Any) -> Call | None:
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        return None
    arguments = value.get("arguments", value.get("parameters", {}))
    return (value["name"], arguments) if isinstance(arguments, dict) else None


def read_calls(text: str) -> list[Call]:
    """The calls in a JSON list of names and arguments, as a target gives them. Any other text has none."""
    try:
        value = json.loads(text) if text.startswith("[") else []
    except (ValueError, RecursionError):
        return []
    calls = list(map(_as_call, value))
    return [call for call in calls if call] if all(calls) and all("arguments" in v for v in value) else []


def _read_json(text: str, opening: str, closing: str) -> tuple[str, list[Call]]:
    """Decoding finds the end of a call, since its arguments may hold the closing tag."""
    kept, calls, position = [], [], 0
    for opened in re.finditer(opening, text):
        if opened.start() < position:
            continue
        try:
            value, end = DECODER.raw_decode(text, opened.end())
        except (ValueError, RecursionError):
            continue
        if (call := _as_call(value)) and (closed := re.compile(closing).match(text, end)):
            kept.append(text[position : opened.start()])
            calls.append(call)
            position = closed.end()
    return "".join([*kept, text[position:]]), calls


def _read_hermes(text: str, tools: Tools) -> tuple[str, list[Call]]:
    return _read_json(text, r"<tool_call>\s*", r"\s*</tool_call>")


def _read_llama(text: str, tools: Tools) -> tuple[str, list[Call]]:
    call_ahead = r'(?=\{\s*(?:"type":\s*"function",\s*)?"name":\s*"[^"]*",\s*"(?:parameters|arguments)")'
    return _read_json(text, r"(?:<\|python_tag\|>\s*)?" + call_ahead, r";?")


def _read_xml(text: str, tools: Tools) -> tuple[str, list[Call]]:
    block = re.compile(r"<tool_call>\s*<function=([^\n>]+)>(.*?)</function>\s*</tool_call>", re.DOTALL)
    schemas = {tool["function"]["name"]: tool["function"].get("parameters") or {} for tool in tools}
    calls = []
    for name, body in block.findall(text):
        properties = schemas.get(name, {}).get("properties", {})
        pairs = re.findall(r"<parameter=([^\n>]+)>\n?(.*?)\n?</parameter>", body, re.DOTALL)
        calls.append((name, {key: _typed(value, properties.get(key, {})) for key, value in pairs}))
    return block.sub("", text), calls


def _typed(text: str, schema: Mapping[str, Any]) -> Any:
    """Convert an argument's text to its declared type.

    Only the schema tells the number 7 from the string "7".
    """
    if any(option.get("type") == "string" for option in [schema, *schema.get("anyOf", ())]):
        return text
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(text)
        except (ValueError, SyntaxError, TypeError, RecursionError):
            continue
    return text


def response_template_style(tokenizer: Any) -> CallStyle:
    """Return the style of tool calls that a tokenizer's own response template defines."""

    def read(text: str, tools: Tools) -> tuple[str, list[Call]]:
        try:
            message = tokenizer.parse_response(text, prefix="", tools=list(tools))
        except (ValueError, KeyError, TypeError):
            return text, []
        calls = [_as_call(entry.get("function")) for entry in message.get("tool_calls") or ()]
        return message.get("content") or "", [call for call in calls if call]

    return CallStyle("response template", read)


HERMES = CallStyle(
    "hermes",
    _read_hermes,
    lambda call: f"<tool_call>\n{to_json({'name': call[0], 'arguments': call[1]})}\n</tool_call>",
)
LLAMA = CallStyle("llama", _read_llama, lambda call: to_json({"name": call[0], "parameters": call[1]}))
XML = CallStyle("xml", _read_xml)
TEXT = CallStyle("text", HERMES.read, HERMES.write)  # for templates that know nothing of tools
