"""The constraint that a request asks for, with `response_format`, `tools` and `tool_choice`."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from tunewright import InputError, JsonSchema
from tunewright.chat.constraints import Constraint, ToolCalls
from tunewright.chat.grammar import unsupported
from tunewright_publish.serve.body import ChatBody, Tool
from tunewright_publish.serve.errors import Refusal

Tools = Sequence[Mapping[str, Any]]
ANY_OBJECT = {"type": "object"}
# Text that a schema forces is worked out in one piece, while every other reply waits.
LONGEST_FORCED, MOST_QUOTES = 20_000, 100
PATTERN_PART = re.compile(r"\{(\d{1,9})[\d,]*\}|\\.|\[(?:\\.|[^\]\\])*\]?|.", re.DOTALL)


@dataclass(frozen=True)
class Structure:
    """What a reply may be: a text, a call of a tool, or either."""

    text: Constraint | None = None  # what a reply that calls nothing must fit
    tools: Tools = ()  # those that the prompt shows
    functions: Mapping[str, Any] = field(default_factory=dict)  # the schema of each tool that may be called
    must_call: bool = False
    is_own: bool = False  # whether `text` is the adapter's constraint, and not the client's
    held: ToolCalls | None = None  # what calls in the template's own way must fit

    @property
    def forced(self) -> bool:
        """Whether a call is written as JSON under the constraint, and not in the template's own way."""
        return bool(self.functions) and not self.held and (self.must_call or self.text is not None)

    @property
    def constraint(self) -> Constraint | None:
        """One forced function's arguments, or else objects with a function's name and its arguments."""
        if not self.forced:
            return self.text or self.held
        if self._only:
            return JsonSchema(self.functions[self._only])
        options = []
        for index, (name, schema) in enumerate(self.functions.items()):
            arguments = _moved(schema, f"/anyOf/{index}/properties/arguments")
            fields = {"name": {"const": name}, "arguments": arguments}
            closed = {"required": list(fields), "additionalProperties": False}
            options.append(ANY_OBJECT | {"properties": fields} | closed)
        if isinstance(self.text, JsonSchema):
            options.append(_moved(self.text.schema, f"/anyOf/{len(options)}"))
        return JsonSchema({"anyOf": options})

    def read_call(self, text: str) -> tuple[str, Any] | None:
        """The function and arguments in a reply under the constraint, or None if it is no whole call."""
        with suppress(ValueError):
            match json.loads(text):
                case dict(arguments) if self._only:
                    return self._only, arguments
                case {"name": str(name), "arguments": dict(arguments)} if name in self.functions:
                    return name, arguments
        return None

    @property
    def _only(self) -> str | None:
        return next(iter(self.functions)) if self.must_call and len(self.functions) == 1 else None


def read_structure(body: ChatBody, tools: Tools, own: Constraint | None) -> Structure:
    """`own` is the adapter's constraint, which holds unless the request asks for another."""
    choice, form = body.tool_choice, body.response_format
    schemas = [tool["function"].get("parameters") or {} for tool in tools]
    for schema in [*schemas, form.json_schema.schema_ if form and form.json_schema else {}]:
        _check_size(json.dumps(schema))
    offered = [tool["function"] for tool in tools]
    if isinstance(choice, Tool):
        offered = [function for function in offered if function["name"] == choice.function.name]
    functions = {each["name"]: ANY_OBJECT | (each.get("parameters") or {}) for each in offered}
    for name in (each["name"] for each in offered if each.get("strict")):
        if cause := unsupported(functions[name]):
            raise InputError(f"Calls of '{name}' cannot be held to its schema ({cause}). Simplify it.")
    # An adapter that learned calls writes their arguments in its schemas' order, as a constraint has them.
    learned, own = isinstance(own, ToolCalls), None if isinstance(own, ToolCalls) else own
    if isinstance(choice, Tool) or choice == "required":
        if not functions:
            raise Refusal(400, "invalid_value", "tool_choice names no tool in `tools`.", "tool_choice")
        # An adapter that writes JSON already was trained without tools in its prompt.
        shown = () if isinstance(own, JsonSchema) and len(functions) == 1 else tools
        held = ToolCalls(must_call=True).of(offered) if learned else None
        return Structure(None, shown, functions, must_call=True, held=held)
    if form is None or form.type == "text":
        if not tools:
            return Structure(own, is_own=True)
        strict = [each if learned or each.get("strict") else {"name": each["name"]} for each in offered]
        is_held = learned or any(each.get("strict") for each in offered)
        return Structure(None, tools, functions, held=ToolCalls().of(strict) if is_held else None)
    if form.type == "json_object":
        is_own = isinstance(own, JsonSchema)
        return Structure(own if is_own else JsonSchema(ANY_OBJECT), tools, functions, is_own=is_own)
    if form.json_schema is None:
        raise Refusal(400, "invalid_value", "response_format lacks its json_schema.", "response_format")
    return Structure(JsonSchema(form.json_schema.schema_), tools, functions)


def _check_size(schema: str) -> None:
    def check(level: dict[str, Any]) -> dict[str, Any]:
        patterns = [level.get("pattern"), *_listed(level.get("patternProperties"))]
        literals = [*level, level.get("const"), *_listed(level.get("enum")), *_listed(level.get("required"))]
        sizes = [_written_out(p) for p in patterns if isinstance(p, str)] + [len(str(x)) for x in literals]
        if max(*sizes, least if isinstance(least := level.get("minLength"), int) else 0) > LONGEST_FORCED:
            raise InputError(f"The schema asks for a text of over {LONGEST_FORCED:,} characters. Shorten it.")
        return level

    json.loads(schema, object_hook=check)
    if schema.count('"x-quote": true') > MOST_QUOTES:
        raise InputError(f"The schema has over {MOST_QUOTES} fields with x-quote. Use fewer.")


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | dict) else []


def _written_out(pattern: str) -> int:
    """The length of a pattern in which each `{n}` is replaced by n copies."""
    groups, last = [0], 0
    for part in PATTERN_PART.finditer(pattern):
        if part[0] == "(":
            groups.append(0)
        elif part[1]:
            groups[-1] -= last
            last = min(last * int(part[1]), LONGEST_FORCED + 1)
        else:
            last = groups.pop() if part[0] == ")" and groups[1:] else 1
        groups[-1] += 0 if part[0] == "(" else last
    return sum(groups)


def _moved(schema: Mapping[str, Any], place: str) -> Any:
    """A schema for use at `place` inside another. References start from the root, which is now further up."""
    return json.loads(json.dumps(schema).replace('"$ref": "#', f'"$ref": "#{place}'))
