"""The prompt that a distilled adapter replaces: reading it from a request, and telling it from others."""

from collections.abc import Mapping
from typing import Any

from tunewright.chat.chat import system_texts
from tunewright.chat.openai import normalize_tools
from tunewright.records.adapter import ReplacedPrompt


def prompt_of(request: Mapping[str, Any]) -> ReplacedPrompt:
    """The prompt in a body of OpenAI's chat API, or in a row of a record. Raises InputError.

    Two requests have the same prompt if the results are equal.
    """
    form, choice = request.get("response_format"), request.get("tool_choice")
    tools = normalize_tools(request.get("tools") or ())
    return ReplacedPrompt(
        # A prompt that was read from a file often differs from the program's by its last newline.
        system_prompt="\n\n".join(system_texts(request["messages"])).strip() or None,
        response_format=None if form == {"type": "text"} else form,
        tools=tools or None,
        tool_choice=choice if tools and choice != "auto" else None,
    )
