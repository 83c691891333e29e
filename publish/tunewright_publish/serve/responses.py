"""OpenAI's Responses API, as a translation to chat completions and back."""

import itertools
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from typing import Any, Literal

from pydantic import Field

from tunewright_publish.serve.body import Open
from tunewright_publish.serve.completion import Json, assemble, verdict_of
from tunewright_publish.serve.errors import Refusal

PASSED_ON = ("model", "temperature", "top_p", "top_logprobs", "stream", "parallel_tool_calls")
STATEFUL = ("previous_response_id", "conversation", "background", "prompt")
ITEMS_KEPT = 4096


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
    reasoning: dict[str, Any] | None = None
    include: list[str] | None = None  # all but the log-probabilities are parts of items that never occur here


class RecentItems:
    """The latest replies' items, in memory. Some clients send only their ids in the next turn."""

    def __init__(self) -> None:
        self._items: dict[str, Json] = {}

    def keep(self, sent: Json, whole: Json) -> None:
        """Remember the items of the response to `sent`, unless that asks to store nothing."""
        for item in whole["output"] if sent.get("store") is not False else ():
            self._items[item["id"]] = item
            if len(self._items) > ITEMS_KEPT:
                del self._items[next(iter(self._items))]

    def resolve(self, item: Any) -> Any:
        """The item that a reference names. Anything else stays as it is."""
        if not isinstance(item, dict) or (item.get("type") != "item_reference" and item.keys() != {"id"}):
            return item
        if found := self._items.get(str(item.get("id"))):
            return found
        message = (
            "A referenced item is no longer here. Send whole items: set `store` to false, which in Vercel's "
            "AI SDK is providerOptions: {openai: {store: false}}."
        )
        raise Refusal(400, "item_not_found", message, "input")


def chat_request(sent: Json, recent: RecentItems) -> Json:
    """A request for a response as one for a chat completion."""
    if isinstance(sent.get("input"), list):
        sent = sent | {"input": list(map(recent.resolve, sent["input"]))}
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
    translated = {
        "max_completion_tokens": body.max_output_tokens,
        "reasoning_effort": (body.reasoning or {}).get("effort"),
        "logprobs": "message.output_text.logprobs" in (body.include or ()) or bool(sent.get("top_logprobs")),
        "stream_options": sent.get("stream") and {"include_usage": True},
        "tools": [_nested(tool) for tool in sent.get("tools") or ()],
        "tool_choice": _nested(sent["tool_choice"]) if isinstance(choice, FunctionTool) else choice,
        "response_format": _nested(form) if form and form.get("type") == "json_schema" else form,
    }
    # It may be forwarded, and some servers refuse an empty list or a null.
    kept = {key: sent[key] for key in PASSED_ON if sent.get(key) is not None}
    return kept | {"messages": messages} | {key: value for key, value in translated.items() if value}


def response(sent: Json, chat: Json) -> Json:
    """A whole chat completion as a response."""
    choice, counts = chat["choices"][0], chat.get("usage") or {}
    message = choice["message"]
    cut = choice["finish_reason"] in ("length", "content_filter") or message.get("refusal")
    items = []
    if message.get("content") or not message.get("tool_calls"):
        items.append(_message_item(chat, message.get("content"), _logprobs(choice)))
    for index, call in enumerate(message.get("tool_calls") or ()):
        name = f"{_id(chat, 'fc')}{index}"
        items.append({"id": name, "type": "function_call", "call_id": call["id"], "status": "completed"})
        items[-1] |= call["function"]
    reason = "max_output_tokens" if choice["finish_reason"] == "length" else "content_filter"
    return _envelope(sent, chat) | {
        "status": "incomplete" if cut else "completed",
        "incomplete_details": {"reason": reason} if cut else None,
        "output": items,
        "usage": response_usage(counts.get("prompt_tokens", 0), counts.get("completion_tokens", 0)),
        **verdict_of(chat),
    }


def response_usage(read: int, written: int) -> Json:
    return {
        "input_tokens": read,
        "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
        "output_tokens": written,
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": read + written,
    }


async def response_events(
    sent: Json, chunks: AsyncGenerator[Json, None], recent: RecentItems
) -> AsyncGenerator[Json, None]:
    """A chat completion's chunks as the events of a response."""
    numbers, has_text = itertools.count(), False
    seen: list[Json] = []

    def events(chunk: Json) -> Iterator[tuple[str, Json]]:
        nonlocal has_text
        if len(seen) == 1:
            yield from ((kind, {"response": _envelope(sent, chunk)}) for kind in ("created", "in_progress"))
        if chunk["choices"] and (text := chunk["choices"][0].get("delta", {}).get("content")):
            item = _message_item(chunk, "", [])
            yield from () if has_text else _opening(item)
            has_text = True
            yield (
                "output_text.delta",
                _place(item) | {"delta": text, "logprobs": _logprobs(chunk["choices"][0])},
            )

    def numbered(kind: str, fields: Json) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(numbers), **fields}

    async with aclosing(chunks):
        async for chunk in chunks:
            seen.append(chunk)
            for event in events(chunk):
                yield numbered(*event)
    recent.keep(sent, whole := response(sent, assemble(seen)))
    for event in _ending(whole):
        yield numbered(*event)


def _ending(whole: Json) -> Iterator[tuple[str, Json]]:
    for index, item in enumerate(whole["output"]):
        if item["type"] == "message":
            [part] = item["content"]
            yield from () if part["text"] else _opening(item)
            yield "output_text.done", _place(item) | {key: part[key] for key in ("text", "logprobs")}
            yield "content_part.done", _place(item) | {"part": part}
        else:
            place = {"item_id": item["id"], "output_index": index}
            begun = item | {"arguments": "", "status": "in_progress"}
            yield "output_item.added", {"output_index": index, "item": begun}
            yield "function_call_arguments.delta", place | {"delta": item["arguments"]}
            yield "function_call_arguments.done", place | {key: item[key] for key in ("name", "arguments")}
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
        "id": _id(chat, "resp"),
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


def _message_item(chat: Json, text: str | None, logprobs: list[Json]) -> Json:
    part = {"type": "output_text", "text": text or "", "annotations": [], "logprobs": logprobs}
    name = _id(chat, "msg")
    return {"id": name, "type": "message", "role": "assistant", "status": "completed", "content": [part]}


def _id(chat: Json, kind: str) -> str:
    return f"{kind}_{chat['id'].removeprefix('chatcmpl-')}"


def _text(content: list[Part] | str | None) -> str:
    return content if isinstance(content, str) else "".join(part.text for part in content or ())


def _nested(flat: Json) -> Json:
    """A tool or a format as chat completions have it, with its fields under the name of its type."""
    return {"type": flat["type"], flat["type"]: {key: value for key, value in flat.items() if key != "type"}}


def _logprobs(choice: Json) -> list[Json]:
    """Here `bytes` is never null."""
    tokens = (choice.get("logprobs") or {}).get("content") or []
    for each in [*tokens, *(top for token in tokens for top in token["top_logprobs"])]:
        each["bytes"] = each["bytes"] or []
    return list(tokens)
