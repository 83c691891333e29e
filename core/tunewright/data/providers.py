"""The chats, tools and responses of Gemini, Bedrock and Anthropic, as OpenAI writes them."""

from collections.abc import Iterator
from typing import Any

from tunewright.base.text import as_text

# Where a response holds its reply: OpenAI's chat and text completions, Gemini's and Bedrock's.
REPLIES = ("choices.0.message", "choices.0.text", "candidates.0.content", "output.message")
OWN_PARTS = (None, "tool_result")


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
