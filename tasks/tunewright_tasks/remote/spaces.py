"""Between a model's text and an environment's JSON."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from tunewright import InputError
from tunewright.base.errors import suggest
from tunewright_tasks.remote.session import Invalid

SYSTEM_PROMPT = "system_prompt"  # a field of the first observation, where a server has one


class Actions:
    """How replies become actions, going by the server's schema."""

    def __init__(self, schema: Mapping[str, Any], field: str | None, pattern: str | None = None) -> None:
        self.fields = {k: v for k, v in schema.get("properties", {}).items() if k != "metadata"}
        self.schema = {key: schema[key] for key in ("required", "$defs") if key in schema}
        self.schema["properties"] = self.fields
        self.pattern = None if pattern is None else _compile(pattern)
        for name in self.pattern.groupindex if self.pattern else filter(None, [field]):
            if name not in self.fields:
                raise InputError(f"The server's action has no field '{name}'. {suggest(name, self.fields)}")
        self.field = field or (next(iter(self.fields)) if len(self.fields) == 1 else None)

    @property
    def calls_tools(self) -> bool:
        """Whether this is an MCP environment, whose actions are calls of the tools that it lists."""
        return {"tool_name", "arguments"} <= self.fields.keys()

    def describe(self) -> str:
        if self.field is None:
            return f"Reply each turn with one JSON object of this schema: {_json(self.schema)}"
        form = {key: value for key, value in self.fields[self.field].items() if key != "title"}
        form |= {key: value for key, value in self.schema.items() if key == "$defs"}
        return f"Reply each turn with your {self.field} and nothing else: {_json(form)}"

    def read(self, reply: str) -> dict[str, Any]:
        """The action in a reply. The server checks its values."""
        if self.pattern is not None:
            if (match := self.pattern.search(reply)) is None:
                raise Invalid("it is not in the form that you were asked for")
            groups = match.groupdict().items()
            return {name: self._value(name, text) for name, text in groups if text is not None}
        if self.field is not None:
            return {self.field: self._value(self.field, reply)}
        if (action := _first_object(reply)) is None:
            raise Invalid("it holds no JSON object")
        return action

    def _value(self, field: str, text: str) -> Any:
        form = self.fields[field]
        if any(option.get("type") == "string" for option in form.get("anyOf", [form])):
            return text.strip()
        try:
            return DECODER.decode(text)
        except (ValueError, RecursionError):
            return text.strip()


def _compile(pattern: str) -> re.Pattern[str]:
    remedy = "Give a regular expression with a group for each field, such as (?P<move>\\w+)."
    try:
        compiled = re.compile(pattern)
    except re.error as error:
        raise InputError(f"The option action_pattern is not valid ({error}). {remedy}") from None
    if not compiled.groupindex:
        raise InputError(f"The option action_pattern has no named group. {remedy}")
    return compiled


def show(observation: Mapping[str, Any], fields: Sequence[str]) -> str:
    """Turn an observation into text for the model.

    A lone text stays as it is, and anything else becomes `name: value` lines. Metadata is left out, since it
    can hold the answer.
    """
    names = fields or [name for name in observation if name not in ("metadata", SYSTEM_PROMPT)]
    shown = {name: value for name in names if (value := observation.get(name)) not in (None, "", [], {})}
    texts = {name: value if isinstance(value, str) else _json(value) for name, value in shown.items()}
    if len(shown) == 1 and isinstance(lone := next(iter(shown.values())), str):
        return lone
    return "\n".join(f"{name}: {text}" for name, text in texts.items()) or "(There is nothing to see.)"


def _refuse(constant: str) -> None:
    raise ValueError(f"{constant} is not JSON")


DECODER = json.JSONDecoder(strict=False, parse_constant=_refuse)


def _first_object(text: str) -> dict[str, Any] | None:
    for start in (index for index, character in enumerate(text) if character == "{"):
        try:
            return dict(DECODER.raw_decode(text, start)[0])
        except (ValueError, RecursionError):
            continue
    return None


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
