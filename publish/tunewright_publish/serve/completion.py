"""One chat completion by the base model or an adapter: its choices, as a whole or in chunks."""

import secrets
import time
from collections.abc import AsyncGenerator, Iterator, Mapping
from contextlib import aclosing
from dataclasses import replace
from typing import Any

from tunewright import derive_seed
from tunewright.base.process import map_bounded
from tunewright.chat.model import ChatRequest, Sampling
from tunewright.chat.quotes import for_messages
from tunewright_publish.serve.body import ChatBody
from tunewright_publish.serve.choice import ChoiceSampler
from tunewright_publish.serve.models import Models
from tunewright_publish.serve.structure import read_structure

COLDEST = 1e-4  # dividing by less can overflow, which would fail everyone in the batch
Json = dict[str, Any]


class ChatCompletion:
    """One chat completion request. Any refusal happens here, before the first byte of a stream is sent."""

    def __init__(self, sent: Json, models: Models, greedy: bool) -> None:
        self.body = body = ChatBody.model_validate(sent)
        self.served = served = models.get(body.model)
        # Only a greedy reply can be held against the threshold.
        greedy = greedy or (models.need_thresholds and served.threshold is not None)
        body.check_supported(greedy)
        # The template reads these as they were sent: the order of a schema's keys is part of the prompt.
        tools = sent["tools"] if body.tools and body.tool_choice != "none" else []
        structure = read_structure(body, tools, served.reply_constraint)
        self.structure = structure = replace(structure, constraint=served.own_if_equal(structure.constraint))
        example = served.pose_chat(sent["messages"], structure.tools)
        self.messages = served.messages(example)
        self.is_own_job = not structure.forced and served.is_own_job(
            example, structure.constraint, body.stops
        )
        temperature = 0.0 if greedy or body.top_p == 0 else body.temperature or 0.0
        sampling = Sampling(
            body.max_completion_tokens or body.max_tokens or models.local.template.context_length,
            temperature if temperature >= COLDEST else 0.0,
            body.top_p or 1.0,
        )
        asked = ChatRequest(self.messages, sampling, adapter=served.slot, tools=structure.tools)
        request, prompt = models.local.token_request(asked)
        request = replace(request, top_logprobs=body.top_logprobs or 0)
        structure = replace(structure, constraint=for_messages(structure.constraint, self.messages))
        if structure.constraint:
            models.local.guides_for(served.slot).start(structure.constraint)
        seed = secrets.randbits(63) if body.seed is None else body.seed
        requests = [replace(request, seed=derive_seed(seed, index)) for index in range(body.n or 1)]
        threshold = served.threshold if self.is_own_job and not sampling.temperature else None
        self.choices = [
            ChoiceSampler(index, models.local, each, prompt, body, structure, threshold)
            for index, each in enumerate(requests)
        ]
        self._prompt_tokens = len(request.prompt)
        self._head = {
            "id": f"chatcmpl-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": body.model,
            "answered_by": body.model,
        }

    async def whole(self) -> Json:
        choices = await map_bounded(ChoiceSampler.whole, self.choices, len(self.choices))
        reply = {"object": "chat.completion", "choices": choices, "usage": self._usage()}
        return self._head | reply | verdict_of(choices[0])

    async def chunks(self) -> AsyncGenerator[Json, None]:
        """The reply as it is written. The last chunk has the usage alone."""
        head = self._head | {"object": "chat.completion.chunk"}
        for choice in self.choices:
            async with aclosing(choice.deltas()) as deltas:
                async for delta in deltas:
                    yield head | {"choices": [delta]} | verdict_of(delta)
        yield head | {"choices": [], "usage": self._usage()}

    def _usage(self) -> dict[str, int]:
        return usage(self._prompt_tokens, sum(choice.length for choice in self.choices))


def usage(read: int, written: int) -> dict[str, int]:
    return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}


def verdict_of(reply: Mapping[str, Any]) -> Json:
    return {key: reply[key] for key in ("confidence", "accepted") if key in reply}


def as_chunks(whole: Json) -> Iterator[Json]:
    """A finished reply as `ChatCompletion.chunks` would have given it."""
    head = {key: whole[key] for key in ("id", "created", "model", "answered_by")}
    head |= {"object": "chat.completion.chunk", **verdict_of(whole)}
    for choice in whole["choices"]:
        delta = dict(choice["message"])
        if "tool_calls" in delta:
            delta["tool_calls"] = [{"index": index, **call} for index, call in enumerate(delta["tool_calls"])]
        said: Json = choice | {"delta": delta, "finish_reason": None}
        del said["message"]
        yield head | {"choices": [said]}
        yield head | {
            "choices": [said | {"delta": {}, "logprobs": None, "finish_reason": choice["finish_reason"]}]
        }
    yield head | {"choices": [], "usage": whole["usage"]}
