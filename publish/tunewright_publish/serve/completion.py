"""One chat completion: its choices, as a whole or as server-sent events."""

import json
import secrets
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from typing import Any

from tunewright import ChatRequest, Sampling, derive_seed, map_bounded
from tunewright_publish.serve.body import ChatBody
from tunewright_publish.serve.choice import ChoiceSampler
from tunewright_publish.serve.errors import as_refusal
from tunewright_publish.serve.models import Models

COLDEST = 1e-4  # dividing by less can overflow, which would fail everyone in the batch


class ChatCompletion:
    """One chat completion request. Any refusal happens here, before the first byte of a stream is sent."""

    def __init__(self, raw: bytes, models: Models, greedy: bool) -> None:
        self.body = body = ChatBody.model_validate_json(raw)
        adapter = models.adapter(body.model)
        body.check_supported(greedy)
        # The template reads these as they were sent: the order of a schema's keys is part of the prompt.
        sent = json.loads(raw)
        messages, tools = sent["messages"], sent["tools"] if body.tools and body.tool_choice != "none" else []
        messages = models.as_trained(body.model, messages)
        temperature = 0.0 if greedy or body.top_p == 0 else body.temperature or 0.0
        sampling = Sampling(
            body.max_completion_tokens or body.max_tokens or models.local.template.context_length,
            temperature if temperature >= COLDEST else 0.0,
            body.top_p or 1.0,
        )
        request, _ = models.local.token_request(ChatRequest(messages, sampling, adapter=adapter, tools=tools))
        request = replace(request, top_logprobs=body.top_logprobs or 0)
        seed = secrets.randbits(63) if body.seed is None else body.seed
        # The adapter's constraint would leave it no way to call a tool.
        constraint = None if tools else models.constraint(body.model)
        self.choices = [
            ChoiceSampler(
                index, models.local, replace(request, seed=derive_seed(seed, index)), body, tools, constraint
            )
            for index in range(body.n or 1)
        ]
        self._prompt_tokens = len(request.prompt)
        self._head = {
            "id": f"chatcmpl-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": body.model,
        }

    async def whole(self) -> dict[str, Any]:
        choices = await map_bounded(ChoiceSampler.whole, self.choices, len(self.choices))
        return self._head | {"object": "chat.completion", "choices": choices, "usage": self._usage()}

    async def events(self) -> AsyncGenerator[str, None]:
        head = self._head | {"object": "chat.completion.chunk"}
        try:
            for choice in self.choices:
                async with aclosing(choice.deltas()) as deltas:
                    async for delta in deltas:
                        yield _event(head | {"choices": [delta]})
        except Exception as error:  # the status has been sent, so the failure goes into the stream
            yield _event(as_refusal(error).body())
            return
        if self.body.stream_options and self.body.stream_options.include_usage:
            yield _event(head | {"choices": [], "usage": self._usage()})
        yield "data: [DONE]\n\n"

    def _usage(self) -> dict[str, int]:
        read, written = self._prompt_tokens, sum(choice.length for choice in self.choices)
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}


def _event(value: dict[str, Any]) -> str:
    return f"data: {json.dumps(value)}\n\n"
