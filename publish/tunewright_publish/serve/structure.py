"""The constraint that a request asks for, with `response_format` or a forced `tool_choice`."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tunewright import JsonSchema, Message, tool_call
from tunewright.chat.constraints import Constraint
from tunewright_publish.serve.body import ChatBody, Tool
from tunewright_publish.serve.errors import Refusal

Tools = Sequence[Mapping[str, Any]]
ANY_OBJECT = {"type": "object"}


@dataclass(frozen=True)
class Structure:
    constraint: Constraint | None
    tools: Tools = ()  # those that the prompt shows
    forced: Sequence[str] = ()  # the tools of which the reply must call one

    def call(self, text: str, call_id: str) -> Message | None:
        """A reply under the constraint as the forced call, or None if it is not whole."""
        try:
            value = json.loads(text)
            name, arguments = (
                (value["name"], value["arguments"]) if self.forced[1:] else (self.forced[0], value)
            )
        except (ValueError, LookupError, TypeError):
            return None
        return {"role": "assistant", "content": None, "tool_calls": [tool_call(name, arguments, call_id)]}


def read_structure(body: ChatBody, tools: Tools, own: Constraint | None) -> Structure:
    """`own` is the adapter's constraint, which holds unless the request asks for another."""
    choice, form = body.tool_choice, body.response_format
    if isinstance(choice, Tool) or choice == "required":
        functions = [tool["function"] for tool in tools]
        forced = [f for f in functions if not isinstance(choice, Tool) or f["name"] == choice.function.name]
        if not forced:
            raise Refusal(
                400, "invalid_value", "tool_choice names no tool that is in `tools`.", "tool_choice"
            )
        # An adapter that writes JSON already was trained without tools in its prompt.
        shown = () if isinstance(own, JsonSchema) and len(forced) == 1 else tools
        return Structure(JsonSchema(_call_schema(forced)), shown, [function["name"] for function in forced])
    if form is None or form.type == "text":
        return Structure(None if tools else own, tools)  # a constraint would leave no way to call a tool
    if tools:
        message = "A JSON response_format leaves no way to call a tool. Set tool_choice, or leave one out."
        raise Refusal(400, "unsupported_value", message, "response_format")
    if form.type == "json_object":
        return Structure(own if isinstance(own, JsonSchema) else JsonSchema(ANY_OBJECT))
    if form.json_schema is None:
        raise Refusal(400, "invalid_value", "response_format lacks its json_schema.", "response_format")
    return Structure(JsonSchema(form.json_schema.schema_))


def _call_schema(functions: Tools) -> dict[str, Any]:
    """The one function's arguments, or else an object with a function's name and its arguments."""
    if len(functions) == 1:
        return ANY_OBJECT | (functions[0].get("parameters") or {})
    calls = []
    for index, function in enumerate(functions):
        # References start from the root, which is now further up.
        moved = f'"$ref": "#/anyOf/{index}/properties/arguments'
        arguments = json.loads(json.dumps(_call_schema([function])).replace('"$ref": "#', moved))
        fields = {"name": {"const": function["name"]}, "arguments": arguments}
        calls.append(
            ANY_OBJECT | {"properties": fields, "required": list(fields), "additionalProperties": False}
        )
    return {"anyOf": calls}
