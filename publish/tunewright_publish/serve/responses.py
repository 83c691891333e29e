"""OpenAI's Responses API, as a translation to chat completions and back. Nothing is stored."""

import itertools
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from typing import Any, Literal

from pydantic import Field

from tunewright_publish.serve.body import Open
from tunewright_publish.serve.completion import Json, verdict_of
from tunewright_publish.serve.errors import Refusal

PASSED_ON = ("model", "temperature", "top_p", "stream", "parallel_tool_calls")
STATEFUL = ("previous_response_id", "conversation", "background", "prompt")


class Part(Open):
    type: Literal["input_text", "output_text", "text"]
    text: str


class Item(Open):
    type: Literal["message", "function_call", "function_call_output", "reasoning"] = "message"
    role: str = "user"
    content: list[Part] | str | None = None
    name: str = ""
    arguments: str = "{}"
    call_id: str = ""
    output: list[Part] | str = ""


class FunctionTool(Open):
    type: Literal["function"]
    name: str


class Text(Open):
    format: dict[str, Any] | None = None


class ResponsesBody(Open):
    input: list[Item] | str
    instructions: str | None = None
    tools: list[FunctionTool] | None = None
    tool_choice: FunctionTool | str | None = None
    text: Text = Field(default_factory=Text)
    max_output_tokens: Any = None


def chat_request(sent: Json) -> Json:
    body = ResponsesBody.model_validate(sent)
    for key in filter(sent.get, STATEFUL):
        raise Refusal(400, "unsupported_value", "Nothing is stored here. Send the whole conversation.", key)
    messages: list[Json] = [{"role": "system", "content": body.instructions}] if body.instructions else []
    for item in [Item(content=body.input)] if isinstance(body.input, str) else body.input:
        if item.type == "message":
            messages.append({"role": item.role, "content": _text(item.content)})
        elif item.type == "function_call_output":
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": _text(item.output)})
        elif item.type == "function_call":
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": None})
            function = {"name": item.name, "arguments": item.arguments}
            call = {"id": item.call_id, "type": "function", "function": function}
            messages[-1].setdefault("tool_calls", []).append(call)
    form, choice = body.text.format, body.tool_choice
    return {key: sent[key] for key in PASSED_ON if key in sent} | {
        "messages": messages,
        "max_tokens": body.max_output_tokens,
        "tools": [_wrapped(tool) for tool in sent.get("tools") or ()],
        "tool_choice": _wrapped(sent["tool_choice"]) if isinstance(choice, FunctionTool) else choice,
        "response_format": form
        and {"type": form.get("type"), "json_schema": form if "schema" in form else None},
    }


def response(sent: Json, chat: Json) -> Json:
    """A whole chat completion as a response."""
    choice, counts = chat["choices"][0], chat["usage"]
    message, cut = choice["message"], choice["finish_reason"] in ("length", "content_filter")
    items = (
        [_message_item(chat, message["content"])] if message["content"] or "tool_calls" not in message else []
    )
    items += [
        {"id": f"fc_{call['id']}", "type": "function_call", "call_id": call["id"], "status": "completed"}
        | call["function"]
        for call in message.get("tool_calls", ())
    ]
    reason = "max_output_tokens" if choice["finish_reason"] == "length" else "content_filter"
    return _envelope(sent, chat) | {
        "status": "incomplete" if cut else "completed",
        "incomplete_details": {"reason": reason} if cut else None,
        "output": items,
        "usage": {
            "input_tokens": counts["prompt_tokens"],
            "input_tokens_details": {"cached_tokens": 0},
            "output_tokens": counts["completion_tokens"],
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": counts["total_tokens"],
        },
        **verdict_of(choice),
    }


async def response_events(sent: Json, chunks: AsyncGenerator[Json, None]) -> AsyncGenerator[Json, None]:
    """A chat completion's chunks as the events of a response."""
    numbers, stream = itertools.count(), _Stream(sent)
    async with aclosing(chunks):
        async for chunk in chunks:
            for kind, fields in stream.read(chunk):
                yield {"type": f"response.{kind}", "sequence_number": next(numbers), **fields}


class _Stream:
    def __init__(self, sent: Json) -> None:
        self.sent = sent
        self.choice: Json = {}
        self.message: Json = {"content": ""}

    def read(self, chunk: Json) -> Iterator[tuple[str, Json]]:
        if not chunk["choices"]:
            whole = response(self.sent, chunk | {"choices": [self.choice | {"message": self.message}]})
            yield from self._ending(whole)
            return
        if not self.choice:
            yield from (
                (kind, {"response": _envelope(self.sent, chunk)}) for kind in ("created", "in_progress")
            )
        [self.choice] = chunk["choices"]
        if text := self.choice["delta"].get("content"):
            item = _message_item(chunk, "")
            if not self.message["content"]:
                yield from _opening(item)
            self.message["content"] += text
            yield "output_text.delta", _place(item) | {"delta": text, "logprobs": []}
        if calls := self.choice["delta"].get("tool_calls"):
            self.message.setdefault("tool_calls", []).extend(calls)

    def _ending(self, whole: Json) -> Iterator[tuple[str, Json]]:
        for index, item in enumerate(whole["output"]):
            if item["type"] == "message":
                [part] = item["content"]
                yield from () if part["text"] else _opening(item)
                yield "output_text.done", _place(item) | {"text": part["text"], "logprobs": []}
                yield "content_part.done", _place(item) | {"part": part}
            else:
                place = {"item_id": item["id"], "output_index": index}
                begun = item | {"arguments": "", "status": "in_progress"}
                yield "output_item.added", {"output_index": index, "item": begun}
                yield "function_call_arguments.delta", place | {"delta": item["arguments"]}
                yield (
                    "function_call_arguments.done",
                    place | {key: item[key] for key in ("name", "arguments")},
                )
            yield "output_item.done", {"output_index": index, "item": item}
        yield whole["status"], {"response": whole}


def _opening(item: Json) -> Iterator[tuple[str, Json]]:
    yield "output_item.added", {"output_index": 0, "item": item | {"status": "in_progress", "content": []}}
    yield "content_part.added", _place(item) | {"part": item["content"][0]}


def _place(item: Json) -> Json:
    return {"item_id": item["id"], "output_index": 0, "content_index": 0}


def _envelope(sent: Json, chat: Json) -> Json:
    echoed = {key: sent.get(key) for key in ("instructions", "temperature", "top_p", "max_output_tokens")}
    return echoed | {
        "id": chat["id"].replace("chatcmpl-", "resp_"),
        "object": "response",
        "created_at": chat["created"],
        "model": chat["model"],
        "answered_by": chat["answered_by"],
        "status": "in_progress",
        "error": None,
        "incomplete_details": None,
        "output": [],
        "text": sent.get("text") or {"format": {"type": "text"}},
        "tools": sent.get("tools") or [],
        "tool_choice": sent.get("tool_choice") or "auto",
        "parallel_tool_calls": sent.get("parallel_tool_calls") is not False,
    }


def _message_item(chat: Json, text: str | None) -> Json:
    part = {"type": "output_text", "text": text or "", "annotations": []}
    name = chat["id"].replace("chatcmpl-", "msg_")
    return {"id": name, "type": "message", "role": "assistant", "status": "completed", "content": [part]}


def _text(content: list[Part] | str | None) -> str:
    return content if isinstance(content, str) else "".join(part.text for part in content or ())


def _wrapped(tool: Json) -> Json:
    return {"type": "function", "function": {k: v for k, v in tool.items() if k not in ("type", "strict")}}
