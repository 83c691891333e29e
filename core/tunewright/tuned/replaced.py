"""The prompt that a distilled adapter replaces: reading it from a request, and telling it from others."""

from collections.abc import Mapping
from typing import Any

from tunewright.chat.chat import system_texts
from tunewright.chat.openai import normalize_tools
from tunewright.records.adapter import ReplacedPrompt


def prompt_of(request: Mapping[str, Any]) -> ReplacedPrompt:
    """The prompt in a body of OpenAI's chat API, or in a row of a record. Raises InputError."""
    form, choice = request.get("response_format"), request.get("tool_choice")
    tools = normalize_tools(request.get("tools") or ())
    return ReplacedPrompt(
        # A prompt that was read from a file often differs from the program's by its last newline.
        system_prompt="\n\n".join(system_texts(request["messages"])).strip() or None,
        response_format=None if form == {"type": "text"} else form,
        tools=tools or None,
        tool_choice=choice if tools and choice != "auto" else None,
    )


def is_same_prompt(first: ReplacedPrompt, second: ReplacedPrompt) -> bool:
    """Whether two results of `prompt_of` ask the same. Of a response format, only the schema counts."""
    return _compared(first) == _compared(second)


def _compared(prompt: ReplacedPrompt) -> dict[str, Any]:
    form = prompt.response_format or {}
    return prompt.model_dump() | {"response_format": (form.get("json_schema") or {}).get("schema", form)}
