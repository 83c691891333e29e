"""Rewriting OpenAI-style messages into what a chat template can show, so that it drops nothing."""

from collections.abc import Callable, Sequence

from tunewright.base.episodes import Message
from tunewright.chat.calls import TEXT, Call, Tools, to_json
from tunewright.chat.openai import ROLES

ROLES |= {"developer": "system", "function": "tool"}

TOOLS_PROMPT = """You can call these tools:
{tools}
To call one, write:
<tool_call>
{{"name": NAME, "arguments": {{...}}}}
</tool_call>"""


def calls_of(message: Message) -> list[Call]:
    """The calls of a normalised message."""
    return [(c["function"]["name"], c["function"]["arguments"]) for c in message.get("tool_calls", ())]


def with_calls_in_content(message: Message, write: Callable[[Call], str]) -> Message:
    if "tool_calls" not in message:
        return message
    parts = [message["content"], *map(write, calls_of(message))]
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": "\n".join(filter(None, parts))}


def in_text_form(messages: Sequence[Message], tools: Tools) -> list[Message]:
    """Rewrite a conversation for a template without tools.

    Schemas go into the system prompt, calls into the replies, and results into user messages.
    """
    assert TEXT.write is not None
    written: list[Message] = []
    for index, message in enumerate(messages):
        if message["role"] != "tool":
            written.append(with_calls_in_content(message, TEXT.write))
            continue
        result = f"<tool_response>\n{message['content']}\n</tool_response>"
        if index and messages[index - 1]["role"] == "tool":
            result = f"{written.pop()['content']}\n{result}"
        written.append({"role": "user", "content": result})
    if not tools:
        return written
    prompt = TOOLS_PROMPT.format(tools="\n".join(to_json(tool["function"]) for tool in tools))
    if written and written[0]["role"] == "system":
        prompt = f"{written.pop(0)['content']}\n\n{prompt}"
    return [{"role": "system", "content": prompt}, *written]


def with_system_as_user(messages: Sequence[Message], start: int) -> list[Message]:
    """System messages from `start` on become the user's, and neighbouring user messages become one."""
    merged: list[Message] = []
    for index, message in enumerate(messages):
        if message["role"] == "system" and index >= start:
            message = message | {"role": "user"}
        if merged and merged[-1]["role"] == message["role"] == "user":
            message = message | {"content": f"{merged.pop()['content']}\n\n{message['content']}"}
        merged.append(message)
    return merged
