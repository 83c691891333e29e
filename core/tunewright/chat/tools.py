"""Typed Python functions as tools."""

import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any

from pydantic import ConfigDict, PydanticUserError, ValidationError, create_model
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import to_jsonable_python

from tunewright.base.errors import InputError, TunewrightError, Ungraded
from tunewright.chat.calls import to_json


class ToolError(Exception):
    """Raised by a tool when the model used it wrongly. The model reads the message and may try again."""


class Tool:
    """A Python function that a model can call.

    The signature gives the schema. The docstring, with its `Args:` section, gives the descriptions.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.name: str = function.__name__
        parameters = inspect.signature(function, eval_str=True).parameters.values()
        for p in parameters:
            if p.annotation is p.empty or p.kind not in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY):
                raise InputError(f"The tool '{self.name}' needs a type and a keyword for '{p.name}'.")
        fields: dict[str, Any] = {
            p.name: (p.annotation, ... if p.default is p.empty else p.default) for p in parameters
        }
        try:
            self._arguments = create_model(self.name, __config__=ConfigDict(extra="forbid"), **fields)
        except PydanticUserError as error:
            raise InputError(f"The tool '{self.name}' takes a type that JSON cannot hold: {error}") from error

    @property
    def schema(self) -> dict[str, Any]:
        description, *sections = re.split(
            r"\n\s*(Args|Returns|Raises):\n", inspect.getdoc(self.function) or ""
        )
        described = dict(zip(sections[::2], sections[1::2], strict=True)).get("Args", "")
        schema = self._arguments.model_json_schema(schema_generator=_Untitled)
        parameters: dict[str, Any] = {"type": "object"}
        parameters |= {
            key: value for key, value in schema.items() if key not in ("title", "additionalProperties")
        }
        for entry in re.split(r"\n(?=\S)", inspect.cleandoc("\n" + described)):
            name, _, text = entry.partition(":")
            if (name := name.split("(")[0].strip()) in parameters["properties"]:
                parameters["properties"][name]["description"] = " ".join(text.split())
        function = {"name": self.name, "description": description.strip(), "parameters": parameters}
        return {"type": "function", "function": function}

    async def __call__(self, arguments: Mapping[str, Any]) -> str:
        """Call the function and return its result as text.

        If the model made a mistake, the text tells it so. If the tool itself fails, the episode is ungraded.
        """
        try:
            checked = self._arguments.model_validate(arguments)
        except ValidationError as error:
            problems = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
            return f"Error: {'; '.join(problems)}"
        try:
            result = self.function(**dict(checked))
            if inspect.isawaitable(result):
                result = await result
        except ToolError as error:
            return f"Error: {error}"
        except TunewrightError:
            raise
        except Exception as error:
            raise Ungraded(
                f"the tool '{self.name}' raised {type(error).__name__}: {error} "
                "(raise ToolError for the model's own mistakes)"
            ) from error
        return result if isinstance(result, str) else to_json(to_jsonable_python(result, fallback=str))


def tool_schema(function: Callable[..., Any]) -> dict[str, Any]:
    """A function's OpenAI-style schema, for `Example.tools` and `Demonstration.tools`."""
    return Tool(function).schema


class _Untitled(GenerateJsonSchema):
    """Generates JSON schemas without titles.

    Titles repeat the names, and would cost tokens in every prompt.
    """

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False
