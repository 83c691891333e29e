"""What a chat template can show. Templates drop what they do not know, so each ability is tried out."""

import logging
import os
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from jinja2 import TemplateError

from tunewright.base.episodes import Message
from tunewright.base.errors import InputError
from tunewright.chat.calls import (
    HERMES,
    LLAMA,
    TEXT,
    XML,
    Call,
    CallStyle,
    Tools,
    response_template_style,
    to_json,
)
from tunewright.chat.openai import calls_of, normalize, normalize_tools
from tunewright.chat.thoughts import thought_and_answer

log = logging.getLogger(__name__)

REFUSALS = (TemplateError, TypeError, ValueError)

SYSTEM = {"role": "system", "content": "PROBE_SYSTEM"}
USER = {"role": "user", "content": "PROBE_USER"}
REPLY = {"role": "assistant", "content": "PROBE_REPLY"}
RESULT = {"role": "tool", "name": "probe", "tool_call_id": "probe0000", "content": "PROBE_RESULT"}
PARAMETERS = {"type": "object", "properties": {"word": {"type": "string", "description": "A word."}}}
TOOLS = normalize_tools([{"name": "probe", "description": "PROBE_TOOL", "parameters": PARAMETERS}])
TOOLS_PROMPT = """You can call these tools:
{tools}
To call one, write:
<tool_call>
{{"name": NAME, "arguments": {{...}}}}
</tool_call>"""


class Dialect:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self._warned_of_reasoning = False

    def render(self, messages: Sequence[Message], tools: Tools = (), *, for_reply: bool = True) -> str:
        fitted, tools = [normalize(message) for message in messages], normalize_tools(tools)
        fitted, tools = self.fit_tools(fitted, tools)
        if self._system_limit is not None:
            fitted = _with_system_as_user(fitted, self._system_limit)
        if self._takes_thinking_field:
            fitted = [_with_thinking_field(m) if m["role"] == "assistant" else m for m in fitted]
        if any(message.get("reasoning_content") for message in fitted):
            self._warn_if_reasoning_is_dropped()
        try:
            return self._apply(fitted, tools, for_reply)
        except REFUSALS as error:
            roles = ", ".join(message["role"] for message in messages)
            raise InputError(
                f"The model's chat template refused a conversation with the roles [{roles}]: {error}. "
                "Change the rows or the system prompt to fit it, or pick another model."
            ) from error

    @cached_property
    def style(self) -> CallStyle:
        """The template's own way to call tools, if it has one that can be read back, or the text form."""
        whole = self.attempt([USER, calling("PROBE_WORD"), RESULT], TOOLS)
        if not all(mark in whole for mark in ("PROBE_TOOL", "PROBE_WORD", "PROBE_RESULT")):
            return TEXT
        called = self.attempt([USER, calling("PROBE_WORD")], TOOLS)
        reply = called[len(os.path.commonprefix([called, self.attempt([USER], TOOLS, for_reply=True)])) :]
        styles = [HERMES, XML, LLAMA]
        if getattr(self.tokenizer, "response_template", None):
            styles.insert(2, response_template_style(self.tokenizer))
        for style in styles:
            _, calls = style.read(reply, TOOLS)
            # Bare JSON is also found inside other styles' wrappers, which must not be taken for text.
            bare = style is not LLAMA or reply.lstrip().startswith("{")
            if calls == [("probe", {"word": "PROBE_WORD"})] and bare:
                return style
        log.warning("This model's own form of tool calls cannot be read back, so the text form is used.")
        return TEXT

    def fit_tools(self, messages: list[Message], tools: Tools) -> tuple[list[Message], Tools]:
        """The messages and tools to hand to the template. If it knows no tools, the messages show them."""
        if not (tools or any(message["role"] == "tool" or "tool_calls" in message for message in messages)):
            return messages, tools
        if self.style is TEXT:
            return _in_text_form(messages, tools), ()
        return [self._fit_calls(message) for message in messages], tools

    def _fit_calls(self, message: Message) -> Message:
        calls = message.get("tool_calls", ())
        fits_text = not calls or not message["content"] or self._shows_text_beside_calls
        if fits_text and (len(calls) < 2 or self._shows_several_calls):
            return message
        if self.style.write is None:
            raise InputError(
                "The model's chat template cannot show a tool call beside text or beside another call. "
                "Give each call a message of its own, or pick another model."
            )
        return _with_calls_in_content(message, self.style.write)

    @cached_property
    def _shows_text_beside_calls(self) -> bool:
        return "PROBE_REPLY" in self.attempt([USER, calling("PROBE_WORD") | REPLY], TOOLS)

    @cached_property
    def _shows_several_calls(self) -> bool:
        return self.attempt([USER, calling("PROBE_WORD", "PROBE_WORD")], TOOLS).count("PROBE_WORD") == 2

    @cached_property
    def _takes_thinking_field(self) -> bool:
        # A template that writes <think> tags reads them from a message's content by itself.
        shown = self.attempt([USER, REPLY | {"thinking": "PROBE_THOUGHT"}])
        return "PROBE_THOUGHT" in shown and "</think>" not in shown

    @cached_property
    def _system_limit(self) -> int | None:
        """The position from which the template takes no system message, or None if it takes any order."""
        if "PROBE_SYSTEM" not in self.attempt([SYSTEM, USER]):
            return 0
        late = self.attempt([USER, REPLY, SYSTEM, USER, USER])
        return None if late.rfind("PROBE_SYSTEM") > late.find("PROBE_REPLY") else 1

    def _warn_if_reasoning_is_dropped(self) -> None:
        if not self._warned_of_reasoning:
            self._warned_of_reasoning = True
            if "PROBE_THOUGHT" not in self.attempt([USER, REPLY | {"reasoning_content": "PROBE_THOUGHT"}]):
                log.warning("The model's chat template leaves `reasoning_content` out. Put it in `content`.")

    def attempt(self, messages: Sequence[Message], tools: Tools = (), for_reply: bool = False) -> str:
        """What the template itself makes of the messages, or nothing if it refuses them."""
        try:
            return self._apply(messages, tools, for_reply)
        except REFUSALS:
            return ""

    def _apply(self, messages: Sequence[Message], tools: Tools, for_reply: bool) -> str:
        text: str = self.tokenizer.apply_chat_template(
            list(messages), tools=list(tools) or None, add_generation_prompt=for_reply, tokenize=False
        )
        return text


def calling(*words: str) -> Message:
    """A reply that calls the tool of `TOOLS` once with each word."""
    calls = [{"id": "probe0000", "name": "probe", "arguments": {"word": word}} for word in words]
    return normalize({"role": "assistant", "tool_calls": calls})


def _with_thinking_field(message: Message) -> Message:
    thought, answer = thought_and_answer(message)
    rest = {key: value for key, value in message.items() if key != "reasoning_content"}
    return rest | {"thinking": thought, "content": answer} if thought else message


def _with_calls_in_content(message: Message, write: Callable[[Call], str]) -> Message:
    if "tool_calls" not in message:
        return message
    parts = [message["content"], *map(write, calls_of(message))]
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": "\n".join(filter(None, parts))}


def _in_text_form(messages: Sequence[Message], tools: Tools) -> list[Message]:
    """Rewrite a conversation for a template without tools.

    Schemas go into the system prompt, calls into the replies, and results into user messages.
    """
    assert TEXT.write is not None
    written: list[Message] = []
    for index, message in enumerate(messages):
        if message["role"] != "tool":
            written.append(_with_calls_in_content(message, TEXT.write))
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


def _with_system_as_user(messages: Sequence[Message], start: int) -> list[Message]:
    """System messages from `start` on become the user's, and neighbouring user messages become one."""
    merged: list[Message] = []
    for index, message in enumerate(messages):
        if message["role"] == "system" and index >= start:
            message = message | {"role": "user"}
        if merged and merged[-1]["role"] == message["role"] == "user":
            message = message | {"content": f"{merged.pop()['content']}\n\n{message['content']}"}
        merged.append(message)
    return merged
