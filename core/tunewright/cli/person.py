"""A person at the terminal, in the model's place."""

import json
import signal
import sys
import threading
from collections.abc import Mapping, Sequence
from typing import Any

from rich.console import Console

from tunewright.base.episodes import Message
from tunewright.base.errors import InputError, suggest
from tunewright.base.terminal import printable
from tunewright.chat.calls import Tools, tool_call
from tunewright.chat.model import ChatRequest, Completion
from tunewright.chat.openai import normalize, normalize_tools
from tunewright.data.text import read_text

TOOL_HELP = """To call a tool, write /NAME and its arguments as a JSON object, on one line.
If it takes one text: /NAME TEXT, or /NAME @FILE, or /NAME and then the lines, up to a lone full stop."""


class Person:
    """A ChatModel for one episode."""

    name = "you"

    def __init__(self, console: Console) -> None:
        self.console = console
        self._shown = 0

    def add_adapter(self, name: str, source: str) -> None:
        raise InputError("A person takes no adapter. Use `tunewright rollout` to watch one play.")

    def show(self, messages: Sequence[Message]) -> None:
        """Print the messages that the person has not seen."""
        for message in map(normalize, messages[self._shown :]):
            self._say(f"\n{message['role']}:", "bold")
            self._say(message["content"])
        self._shown = len(messages)

    async def complete(self, request: ChatRequest) -> Completion:
        first = not self._shown
        self.show(request.messages)
        if first:
            self._explain(request.tools)
        self._shown += 1
        while True:
            self._say("\nyou:", "bold")
            try:
                return Completion(_read_reply(request), "stop", tokens=0)
            except InputError as error:
                self._say(str(error), "yellow")

    def _explain(self, tools: Tools) -> None:
        self._say("\nEnd a reply with an empty line. Ctrl-D leaves.", "dim")
        for function in (tool["function"] for tool in normalize_tools(tools)):
            self._say(
                f"/{function['name']}({', '.join(_fields(function))}): {function.get('description', '')}"
            )
        if tools:
            self._say(TOOL_HELP, "dim")

    def _say(self, text: str, style: str | None = None) -> None:
        self.console.print(printable(text), style=style, soft_wrap=True)


def _read_reply(request: ChatRequest) -> Message:
    while (text := _read_line()).isspace():
        continue
    if not text:
        raise EOFError
    if request.tools and text.startswith("/"):
        name, _, rest = text[1:].strip().partition(" ")
        call = tool_call(name, _arguments(name, rest.strip(), request.tools), f"call_{len(request.messages)}")
        return {"role": "assistant", "content": None, "tool_calls": [call]}
    while not (request.until and request.until(text)) and (line := _read_line()):
        if line.isspace() and text.count("```") % 2 == 0:
            break
        text += line
    return {"role": "assistant", "content": text.rstrip()}


def _arguments(name: str, text: str, tools: Tools) -> Mapping[str, Any]:
    functions = {tool["function"]["name"]: tool["function"] for tool in normalize_tools(tools)}
    if name not in functions:
        raise InputError(f"There is no tool '{name}'. {suggest(name, functions)}")
    fields = _fields(functions[name])
    try:
        if isinstance(arguments := json.loads(text if fields else text or "{}"), dict):
            return arguments
    except ValueError:
        pass
    if len(fields) != 1:
        raise InputError(f"Write the arguments of '{name}' as a JSON object, with: {', '.join(fields)}.")
    if text.startswith("@"):
        return {fields[0]: read_text(text[1:])}
    if not text:
        while (line := _read_line()) and line.strip() != ".":
            text += line
    return {fields[0]: text}


def _fields(function: Mapping[str, Any]) -> list[str]:
    return list((function.get("parameters") or {}).get("properties", ()))


def _read_line() -> str:
    """Read a line from stdin, so that Ctrl-C works at once.

    The event loop takes Ctrl-C for itself, and would act on it only after the line was typed.
    """
    if threading.current_thread() is not threading.main_thread():
        return sys.stdin.readline()
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        return sys.stdin.readline()
    finally:
        signal.signal(signal.SIGINT, previous)
