"""Messages and tools as files and providers spell them, in OpenAI's form. Nothing is lost unnamed."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tunewright.base.episodes import Message
from tunewright.base.errors import suggest
from tunewright.base.text import as_text
from tunewright.chat.openai import BadMessage, has_parts, normalize, normalize_tools
from tunewright.data.cells import cell_text, nested
from tunewright.data.json_rows import parse_json
from tunewright.data.rows import BadRow, fold_name

SPEAKERS = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "ai"), "assistant"),
    **dict.fromkeys(("function_call", "tool_call"), "call"),
    **dict.fromkeys(("tool", "function", "observation", "tool_response", "function_response"), "tool"),
}
KEYS = {
    **dict.fromkeys(("role", "from"), "role"),
    **dict.fromkeys(("content", "value", "text"), "content"),
    **dict.fromkeys(("weight", "loss_weight", "loss", "train", "training"), "weight"),
    **dict.fromkeys(("tool_calls", "function_call"), "tool_calls"),
    **dict.fromkeys(("reasoning_content", "reasoning", "thinking"), "reasoning_content"),
    "name": "name",
    "tool_call_id": "tool_call_id",
}
MESSAGE = 'Write it as {"role": "user", "content": "Hello"}.'
# Where a response holds its reply: OpenAI's chat and text completions, Gemini's and Bedrock's.
REPLY_PATHS = ("choices.0.message", "choices.0.text", "candidates.0.content", "output.message")
OWN_PARTS = (None, "tool_result")

Notes = dict[str, None]  # what the user should know, each said once and in order


def is_message(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    keys = {KEYS.get(fold_name(key)) for key in value}
    return isinstance(value.get("parts"), list) or (
        "role" in keys and ("content" in keys or "tool_calls" in keys)
    )


def read_messages(value: Any, field: str, notes: Notes) -> list[Message]:
    listed = nested(value, field)
    listed = [listed] if isinstance(listed, dict) else listed
    if not isinstance(listed, list) or not listed:
        problem = "it is missing or empty" if listed in (None, "", []) else "it is not a list of messages"
        raise BadRow(field, problem, 'Write it as [{"role": "user", "content": "Hello"}, ...].')
    if all(map(_is_plain, listed)):
        return [{"role": entry["role"], "content": cell_text(entry["content"])} for entry in listed]
    messages = [
        _message(each, f"{field}[{index}]", notes)
        for index, entry in enumerate(listed)
        for each in openai_messages(entry)
    ]
    if any("tool_calls" in message for message in messages):
        _link_results(messages)
    return messages


def read_tools(value: Any, field: str) -> list[dict[str, Any]]:
    with _naming(field):
        return normalize_tools(openai_tools([nested(entry, field) for entry in _listed(value, field)]))


def without_weights(messages: list[Message]) -> list[Message]:
    """The messages of a prompt, which a model reads and is not trained on."""
    return [{k: v for k, v in m.items() if k != "weight"} if "weight" in m else m for m in messages]


def _is_plain(entry: Any) -> bool:
    """Most messages need none of the checks below, which would take most of the time of reading."""
    if not (
        isinstance(entry, dict) and len(entry) == 2 and entry.get("role") in ("user", "assistant", "system")
    ):
        return False
    return isinstance(content := entry.get("content"), str) and bool(content.strip())


def _listed(value: Any, field: str) -> list[Any]:
    listed = nested(value, field)
    return listed if isinstance(listed, list) else [listed]


@contextmanager
def _naming(field: str) -> Iterator[None]:
    try:
        yield
    except BadMessage as error:
        raise BadRow(field, error.problem, error.remedy) from None


def _message(entry: Any, field: str, notes: Notes) -> Message:
    if not isinstance(entry, dict):
        raise BadRow(field, "it is not a message", MESSAGE)
    given = _known_keys(entry, field, notes)
    role = _role(given.pop("role", None), field)
    role, calls = _read_content(role, given, field)
    content = given.pop("content")
    if calls and role != "assistant":
        raise BadRow(f"{field}.tool_calls", f"the {role} makes a call", "Only the assistant can.")
    if not calls and (content is None or (role in ("user", "assistant") and not content.strip())):
        raise BadRow(f"{field}.content", f"the {role}'s message is empty", "Fill it in, or remove it.")
    message: Message = {"role": role, "content": (content or None) if calls else content or ""}
    if calls:
        message["tool_calls"] = calls
    if "weight" in given:
        weight = _weight(given.pop("weight"), field)
        if role == "assistant" and weight != 1:
            message["weight"] = weight
        elif role != "assistant" and weight:
            notes[f"A {role} message has a weight, but only the assistant's are trained on."] = None
    if "reasoning_content" in given:
        notes["`reasoning_content` is trained on only if the model's chat template shows it."] = None
    return message | given


def _read_content(role: str, given: dict[str, Any], field: str) -> tuple[str, list[dict[str, Any]]]:
    """Make `given["content"]` text or None, and return the role and the calls as OpenAI writes them."""
    content, calls = given.get("content"), _listed(given.pop("tool_calls", []), f"{field}.tool_calls")
    if role == "call":
        role, content, calls = "assistant", None, calls + _listed(content, field)
    elif role != "tool" and isinstance(content, list | dict):
        listed = _listed(content, field)
        content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in listed] or ""
        if content and not has_parts(content):
            remedy = "Write JSON as text, in quotes."
            raise BadRow(f"{field}.content", "it is neither text nor content parts", remedy)
    with _naming(place := f"{field}.tool_calls" if calls else f"{field}.content"):
        message = {**given, "role": role, "content": content, "tool_calls": calls}
        plain = normalize(message, lambda text: parse_json(text, place), unnamed="")
    given |= {key: plain[key] for key in ("reasoning_content",) if key in plain}
    given["content"] = None if content is None and role != "tool" else cell_text(plain["content"])
    for call in (calls := plain.get("tool_calls", [])):
        call["id"] = cell_text(call["id"])
        call["function"]["arguments"] = cell_text(call["function"]["arguments"])
    return role, calls


def _known_keys(entry: dict[str, Any], field: str, notes: Notes) -> dict[str, Any]:
    given: dict[str, Any] = {}
    for key, value in entry.items():
        name = KEYS.get(key) or KEYS.get(fold_name(key))
        if value is None or (name != "content" and value in ("", [], {})):
            continue
        if name in ("name", "tool_call_id", "reasoning_content"):
            value = cell_text(value)
        if name is None:
            notes[f"The message field '{key}' is not supported, and is not used."] = None
        elif given.setdefault(name, value) != value:
            raise BadRow(f"{field}.{key}", f"the message gives its {name} twice", "Keep one.")
    return given


def _role(name: Any, field: str) -> str:
    if not isinstance(name, str):
        raise BadRow(f"{field}.role", "the message has no role", MESSAGE)
    if (role := SPEAKERS.get(fold_name(name))) is None:
        known = suggest(name, ("system", "user", "assistant", "tool"))
        raise BadRow(f"{field}.role", f"{name[:40]!r} is not a role", known)
    return role


def _weight(value: Any, field: str) -> float:
    if isinstance(value, int | float) and 0 <= value <= 1e6:
        return int(value) if value == int(value) else value
    raise BadRow(f"{field}.weight", f"{value!r} is not a weight", "Give 0 to leave the reply out, else 1.")


def _link_results(messages: list[Message]) -> None:
    """Older forms have no ids: there, results answer the calls in order."""
    waiting: list[dict[str, Any]] = []
    count = 0
    for message in messages:
        if "tool_calls" in message:
            waiting = list(message["tool_calls"])
            for call in waiting:
                count += 1
                call["id"] = call["id"] or f"call_{count}"
        elif message["role"] == "tool" and waiting:
            message.setdefault("tool_call_id", waiting.pop(0)["id"])


def openai_messages(entry: Any) -> list[Any]:
    """One message. The results of tools, which these providers put among its parts, become messages too."""
    if not isinstance(entry, dict) or not (entry.get("role") in ("user", "assistant") or "parts" in entry):
        return [entry]
    parts = entry.get("parts", entry.get("content"))
    if not isinstance(parts, list) or not any(
        isinstance(p, dict) and p.get("type") in OWN_PARTS for p in parts
    ):
        return [entry]
    converted = [_part(part) if isinstance(part, dict) else part for part in parts]
    results = [part for part in converted if isinstance(part, dict) and part.get("role") == "tool"]
    content = [part for part in converted if part not in results]
    rest = {key: value for key, value in entry.items() if key != "parts"}
    return results + ([{"role": "user", **rest, "content": content}] if content else [])


def plain_text(value: Any) -> str:
    """A system prompt or a tool's result, which may be given as a list of parts."""
    parts = value.get("parts", [value]) if isinstance(value, dict) else value
    if (
        isinstance(parts, list)
        and parts
        and all(isinstance(p, dict) and {"text", "json"} & set(p) for p in parts)
    ):
        return "\n".join(as_text(part.get("text", part.get("json"))) for part in parts)
    return as_text(value)


def openai_tools(entries: list[Any]) -> Iterator[Any]:
    for entry in entries:
        if not isinstance(entry, dict):
            yield entry
        elif isinstance(group := entry.get("functionDeclarations", entry.get("function_declarations")), list):
            yield from group
        elif isinstance(spec := entry.get("toolSpec"), dict) and isinstance(spec.get("inputSchema"), dict):
            yield _with_parameters(spec, "inputSchema", spec["inputSchema"].get("json"))
        else:
            yield (
                _with_parameters(entry, "input_schema", entry["input_schema"])
                if "input_schema" in entry
                else entry
            )


def _with_parameters(tool: dict[str, Any], old_key: str, schema: Any) -> dict[str, Any]:
    return {key: value for key, value in tool.items() if key != old_key} | {"parameters": schema}


def _part(part: dict[str, Any]) -> dict[str, Any]:
    match part:
        case {"type": "tool_result", "tool_use_id": id}:
            return {"role": "tool", "content": plain_text(part.get("content", "")), "tool_call_id": id}
        case {"toolResult": {"toolUseId": id, "content": content}}:
            return {"role": "tool", "content": plain_text(content), "tool_call_id": id}
        case {"functionResponse": dict(result)} | {"function_response": dict(result)}:
            named = {"name": result.get("name"), "tool_call_id": result.get("id")}
            return {"role": "tool", "content": as_text(result.get("response")), **named}
        case {"type": _}:
            return part
        case {"toolUse": dict(call)}:
            return {**call, "type": "tool_use", "id": call.get("toolUseId")}
        case {"functionCall": dict(call)} | {"function_call": dict(call)}:
            return {**call, "type": "tool_use", "input": call.get("args")}
        case {"reasoningContent": {"reasoningText": {"text": text}}} | {"thought": True, "text": text}:
            return {"type": "reasoning", "text": text}
        case {"text": text}:
            return {"type": "text", "text": text}
    return {"type": next(iter(part), None)}  # an image, say, which the parser then refuses by name
