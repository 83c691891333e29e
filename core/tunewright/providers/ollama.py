"""Noticing that Ollama cut a prompt. It drops what does not fit, and answers as if all were well."""

import json
from collections.abc import Mapping
from typing import Any

import httpx2

from tunewright.base.errors import Ungraded
from tunewright.chat.model import ContextFull

FINGERPRINT = "fp_ollama"
PADDING = " 1 2 3"  # several tokens in any tokenizer


async def check_whole_prompt(
    client: httpx2.AsyncClient, url: str, request: Mapping[str, Any], response: Mapping[str, Any]
) -> None:
    """Raise ContextFull if the chat completion `response` answers only a part of `request`.

    `url` is where the request went, and ends in /chat/completions. Servers other than Ollama refuse a
    prompt that is too long, so nothing is sent to them.
    """
    if response.get("system_fingerprint") != FINGERPRINT:
        return
    try:
        context = await _context_length(client, url, request["model"])
        whole = await _is_whole(client, url, request, response["usage"], context)
    except (httpx2.HTTPError, ValueError, LookupError, TypeError) as error:
        raise Ungraded(
            f"Ollama did not say whether it read the whole prompt ({type(error).__name__})"
        ) from None
    if not whole:
        size = f" of {context:,} tokens" if context else ""
        raise ContextFull(
            f"Ollama cut the prompt to fit its context{size}; "
            "start it with a larger OLLAMA_CONTEXT_LENGTH, or raise num_ctx in the model's Modelfile"
        )


async def _context_length(client: httpx2.AsyncClient, url: str, model: str) -> int | None:
    """None where Ollama does not tell, as behind a proxy that passes on only the OpenAI routes."""
    answer = await client.get(url.removesuffix("/v1/chat/completions") + "/api/ps")
    loaded = answer.json().get("models") or () if answer.is_success else ()
    lengths = (entry.get("context_length") for entry in loaded if entry["name"] in (model, f"{model}:latest"))
    return next(lengths, None)


async def _is_whole(
    client: httpx2.AsyncClient,
    url: str,
    request: Mapping[str, Any],
    usage: Mapping[str, int],
    context: int | None,
) -> bool:
    messages, counted = [dict(message) for message in request["messages"]], usage["prompt_tokens"]
    spoken = [message for message in messages if message["role"] != "system"] or messages
    if context is not None:
        if usage["total_tokens"] > context:  # the reply pushed the prompt's start out
            return False
        # Ollama drops whole messages first, the oldest first, and then tokens, of which it keeps at least
        # half a context. A dropped message has no more tokens than bytes.
        dropped_at_most = len(json.dumps(spoken[:-1]))
        if counted < context // 2 and counted + dropped_at_most < context:
            return True
    # If the oldest message was read whole, a longer one makes the count grow.
    content = spoken[0].get("content") or ""
    spoken[0]["content"] = (
        content + PADDING if isinstance(content, str) else [*content, {"type": "text", "text": PADDING}]
    )
    again = await client.post(url, json={**request, "messages": messages, "max_tokens": 1})
    return bool(again.raise_for_status().json()["usage"]["prompt_tokens"] > counted)
