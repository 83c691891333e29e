"""A served model, spoken to in messages."""

import json
from collections.abc import Callable
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from tunewright import InputError, Message, Ungraded
from tunewright.base.episodes import Finish
from tunewright.chat.model import ChatRequest, Completion
from tunewright_backends.endpoint.server import Server


class Function(BaseModel):
    name: str
    arguments: str | dict[str, Any] = "{}"


class ToolCall(BaseModel):
    function: Function


class ResponseMessage(BaseModel):
    content: str | None = None
    tool_calls: list[ToolCall] | None = None


class ResponseChoice(BaseModel):
    message: ResponseMessage
    finish_reason: str | None = None


class Usage(BaseModel):
    completion_tokens: int | None = None


class ChatResponse(BaseModel):
    choices: list[ResponseChoice] = Field(min_length=1)
    usage: Usage | None = None


class EndpointModel:
    """A model on an OpenAI-compatible server.

    `url`, `api_key` and `served_name` are for tasks that have another program call the model.
    """

    def __init__(self, name: str, server: Server, find: Callable[[str], str]) -> None:
        self.name = find(name)
        self.url = server.url
        self.api_key = server.api_key
        self._server = server
        self._find = find
        self._adapters: dict[str, str] = {}

    def add_adapter(self, name: str, source: str) -> None:
        served = self._find(source)
        base = self._server.models[served]
        if base != self.name and base in self._server.models:
            raise InputError(
                f"The server's '{served}' adapts '{base}', not '{self.name}'. Use --model {base}."
            )
        self._adapters[name] = served

    def served_name(self, adapter: str | None) -> str:
        return self.name if adapter is None else self._adapters[adapter]

    async def complete(self, request: ChatRequest) -> Completion:
        body = await self._server.complete(
            model=self.served_name(request.adapter),
            messages=request.messages,
            max_tokens=request.sampling.max_tokens,
            temperature=request.sampling.temperature,
            top_p=request.sampling.top_p,
            seed=request.seed % 2**31,  # some servers keep it in 32 bits
            **({"tools": request.tools} if request.tools else {}),
        )
        try:
            reply = ChatResponse.model_validate_json(body)
        except ValidationError:
            raise Ungraded(f"The server at {self.url} sent something other than a chat completion") from None
        choice = reply.choices[0]
        if choice.finish_reason in ("abort", "error", "content_filter"):
            raise Ungraded(f"The server at {self.url} broke its reply off ({choice.finish_reason})")
        # Servers drop the stop text that they find, so it is looked for here.
        text = choice.message.content or ""
        ends = [text.index(stop) + len(stop) for stop in request.stop if stop in text]
        message: Message = {"role": "assistant", "content": text[: min(ends, default=None)]}
        if choice.message.tool_calls:
            message["tool_calls"] = _calls(choice.message.tool_calls, len(request.messages))
        finish: Finish = "length" if choice.finish_reason == "length" and not ends else "stop"
        return Completion(message, finish, tokens=reply.usage.completion_tokens if reply.usage else None)


def _calls(calls: list[ToolCall], position: int) -> list[dict[str, Any]]:
    """Return a reply's tool calls with new ids. A server's random ids would make equal episodes differ."""
    entries = []
    for index, call in enumerate(calls):
        arguments = call.function.arguments
        text = arguments if isinstance(arguments, str) else json.dumps(arguments)
        function = {"name": call.function.name, "arguments": text}
        entries.append({"id": f"call{position:03}{index:02}", "type": "function", "function": function})
    return entries
