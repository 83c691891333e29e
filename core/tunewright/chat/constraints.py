"""Constraints: which replies are possible."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from tunewright.base.errors import InputError
from tunewright.chat.openai import normalize_tools

# The keywords of JSON Schema whose values are schemas. Elsewhere, a key may be a field's name or data.
HOLD_SCHEMAS = ("items", "prefixItems", "additionalProperties", "propertyNames", "anyOf", "oneOf", "allOf")
HOLD_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")


@dataclass(frozen=True)
class Choices:
    """The reply is one of these texts. Greedy decoding gives the likeliest whole one."""

    labels: Sequence[str]

    def __post_init__(self) -> None:
        if (
            isinstance(self.labels, str)
            or not self.labels
            or not all(isinstance(x, str) for x in self.labels)
        ):
            raise InputError(f"Choices needs a list of texts, not {self.labels!r}.")
        object.__setattr__(self, "labels", tuple(dict.fromkeys(self.labels)))

    def to_json(self) -> dict[str, Any]:
        """The constraint as recipes and adapters store it."""
        return {"choices": list(self.labels)}

    def __str__(self) -> str:
        return f"one of {len(self.labels):,} labels"


@dataclass(frozen=True)
class JsonSchema:
    """The reply is JSON that fits this schema. An object's `properties` come in the schema's order."""

    schema: Mapping[str, Any]

    def to_json(self) -> dict[str, Any]:
        """The constraint as recipes and adapters store it. The text keeps the keys' order and nulls."""
        return {"json_schema": json.dumps(self.schema, ensure_ascii=False)}

    @property
    def has_quotes(self) -> bool:
        """Whether some string is marked `"x-quote": true`, and must be words of the last user message."""
        return '"x-quote": true' in json.dumps(self.schema)

    def rewritten(self, rewrite: Callable[[dict[str, Any]], dict[str, Any]]) -> "JsonSchema":
        """A copy in which `rewrite` has changed a copy of each subschema, the innermost first."""

        def visit(node: Any) -> Any:
            if not isinstance(node, Mapping):
                return [visit(inner) for inner in node] if isinstance(node, list) else node
            level = {key: visit(inner) if key in HOLD_SCHEMAS else inner for key, inner in node.items()}
            for key in HOLD_NAMED_SCHEMAS:
                if isinstance(node.get(key), Mapping):
                    level[key] = {name: visit(inner) for name, inner in node[key].items()}
            return rewrite(level)

        return JsonSchema(visit(self.schema))

    def standard(self) -> Mapping[str, Any]:
        """The schema without our own `x-` keywords, for a reader."""
        return self.rewritten(lambda node: {k: v for k, v in node.items() if not k.startswith("x-")}).schema

    def __hash__(self) -> int:
        return hash(json.dumps(self.schema, sort_keys=True))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, JsonSchema) and self.to_json() == other.to_json()

    def __str__(self) -> str:
        return "JSON that fits a schema" + self.has_quotes * ", in which some fields quote the input"


@dataclass(frozen=True)
class Regex:
    """The whole reply matches this regular expression, which may not look ahead or behind."""

    pattern: str

    def to_json(self) -> dict[str, Any]:
        """The constraint as recipes and adapters store it."""
        return {"regex": self.pattern}

    def __str__(self) -> str:
        return "text that matches a pattern"


@dataclass(frozen=True)
class ToolCalls:
    """The reply is text, calls or both, and each call fits its tool. The tools are those of the request."""

    schemas: str | None = None  # once `of` has set them: each function's parameters by its name, as JSON
    must_call: bool = False

    def of(self, tools: Sequence[Mapping[str, Any]]) -> "ToolCalls":
        """The constraint for a request with these tools."""
        if self.schemas is not None:
            return self
        functions = (tool["function"] for tool in normalize_tools(tools))
        schemas = {each["name"]: {"type": "object"} | (each.get("parameters") or {}) for each in functions}
        return ToolCalls(json.dumps(schemas), self.must_call)

    @property
    def functions(self) -> dict[str, Any]:
        return dict(json.loads(self.schemas or "{}"))

    def to_json(self) -> dict[str, Any]:
        """The constraint as recipes and adapters store it."""
        return {"tool_calls": True}

    def __str__(self) -> str:
        return "text, or calls that fit their tools' schemas"


Constraint = Choices | JsonSchema | Regex | ToolCalls
"""Which replies are possible."""
ConstraintSetting = Constraint | Literal["auto"] | None  # "auto" is whichever the task gives
FORMS = "Give auto, none, choices:A,B,C, regex:PATTERN, or the name of a file with a JSON schema."


def either(one: ConstraintSetting, other: ConstraintSetting) -> Constraint | None:
    """The constraint that allows the replies of both, where they are of a kind that can be joined."""
    if isinstance(one, Choices) and isinstance(other, Choices):
        return Choices([*one.labels, *other.labels])
    if isinstance(one, Regex) and isinstance(other, Regex):
        return one if one == other else Regex(f"({one.pattern})|({other.pattern})")
    if isinstance(one, JsonSchema) and isinstance(other, JsonSchema) and one != other:
        schemas = [one.schema, other.schema]
        # A reference starts at the top of its schema, and would lead astray inside another.
        if '"$ref"' not in json.dumps(schemas):
            spacing = {key: value for key, value in other.schema.items() if key == "x-guidance"}
            return JsonSchema({"anyOf": schemas, **spacing})
    return None


def read_constraint(spec: str | Mapping[str, Any], locate: Callable[[str], str] = str) -> ConstraintSetting:
    """Read the setting `constraint`: what `--constraint` takes, or what `to_json` gives."""
    match spec:
        case "auto":
            return "auto"
        case "none":
            return None
        case {"choices": labels}:
            return Choices(labels)
        case {"tool_calls": True}:
            return ToolCalls()
        case {"regex": str(pattern)}:
            return Regex(pattern)
        case {"json_schema": Mapping() as schema}:
            return JsonSchema(schema)
        case {"json_schema": str(text)}:
            return _schema(text, "The constraint")
        case str() if spec.startswith("choices:"):
            return Choices(
                [label.strip() for label in spec.removeprefix("choices:").split(",") if label.strip()]
            )
        case str() if spec.startswith("regex:"):
            return Regex(spec.removeprefix("regex:"))
        case str() if os.path.isfile(path := locate(spec)):  # noqa: PTH113 - it takes any text
            return _schema(Path(path).read_bytes(), spec)
    raise InputError(f"{spec!r} is not a constraint. {FORMS}")


def write_constraint(constraint: ConstraintSetting) -> str | dict[str, Any]:
    """The reverse of `read_constraint`."""
    return "none" if constraint is None else "auto" if constraint == "auto" else constraint.to_json()


def _schema(text: str | bytes, where: str) -> JsonSchema:
    try:
        return JsonSchema(dict(json.loads(text)))
    except (ValueError, TypeError) as error:
        raise InputError(f"{where} is not a JSON schema ({error}). Correct it.") from error


def constraint_instructions(constraint: Constraint) -> str:
    """The words that tell a model which replies are possible, for one that was not trained on them."""
    if isinstance(constraint, Choices):
        labels = "\n".join(constraint.labels)
        return f"Classify each message. Reply with exactly one of these labels:\n{labels}"
    if isinstance(constraint, Regex):
        return f"Reply with nothing but text that matches this regular expression:\n{constraint.pattern}"
    if isinstance(constraint, ToolCalls):
        return "Call a tool where one fits the request, and otherwise reply in words."
    schema = constraint.standard()
    return f"Reply with JSON alone, which fits this schema:\n{json.dumps(schema, ensure_ascii=False)}"
