"""One chat completion by the base model or an adapter: its chunks, and the whole that they add up to."""

import secrets
import time
from collections.abc import AsyncGenerator, Iterator, Mapping, Sequence
from contextlib import aclosing
from dataclasses import replace
from typing import Any

from tunewright import Reply, derive_seed
from tunewright.base.process import map_bounded
from tunewright.chat.model import Sampling
from tunewright.chat.quotes import for_messages
from tunewright_publish.serve.body import ChatBody
from tunewright_publish.serve.choice import ChoiceSampler, WholeChoice, last_deltas
from tunewright_publish.serve.models import Models
from tunewright_publish.serve.structure import read_structure

COLDEST = 1e-4  # dividing by less can overflow, which would fail everyone in the batch
WHOLE = "chat.completion"
Json = dict[str, Any]


class ChatCompletion:
    """One chat completion request. Making it can take a second, to compile its schema.

    Any refusal happens then, before the first byte of a stream is sent.
    """

    def __init__(self, sent: Json, models: Models, greedy: bool, probabilities: bool = False) -> None:
        """With `probabilities`, a decoder's choice is a `WholeChoice` too, which has them."""
        self.sent = sent  # what the fallback is asked
        self.body = body = ChatBody.model_validate(sent)
        self.served = served = models.get(body.model)
        # Only a greedy reply can be held against the threshold.
        greedy = greedy or models.is_encoder or (models.need_thresholds and served.threshold is not None)
        body.check_supported(greedy)
        # The template reads these as they were sent: the order of a schema's keys is part of the prompt.
        tools = sent["tools"] if body.tools and body.tool_choice != "none" else []
        structure = read_structure(body, tools, served.reply_constraint)
        if structure.must_call and structure.held and not served.guides.can_follow(structure.held):
            structure = replace(structure, held=None)  # so the call is forced as JSON
        self.structure = structure
        constraint = served.own_if_equal(structure.constraint)
        example = served.pose_chat(sent["messages"], structure.tools)
        self.messages = served.messages(example)
        self.is_own_job = not structure.forced and served.is_own_job(example, constraint, body.stops)
        temperature = 0.0 if greedy or body.top_p == 0 else body.temperature or 0.0
        sampling = Sampling(
            body.limit or models.context_length or 1,
            temperature if temperature >= COLDEST else 0.0,
            body.top_p or 1.0,
        )
        self._head = head(body.model, body.model)
        self.choices: Sequence[ChoiceSampler | WholeChoice]
        if models.is_encoder or probabilities:
            choices = range(body.n or 1)
            self.choices = [
                WholeChoice(index, served, example, sampling, body, constraint) for index in choices
            ]
            self._prompt_tokens = served.count_tokens(example)
            return
        request, prompt = served.token_request(example, sampling)
        request = replace(request, top_logprobs=body.top_logprobs or 0)
        if constraint := for_messages(constraint, self.messages):
            served.guides.start(constraint)
        seed = secrets.randbits(63) if body.seed is None else body.seed
        requests = [replace(request, seed=derive_seed(seed, index)) for index in range(body.n or 1)]
        threshold = served.threshold if self.is_own_job and not sampling.temperature else None
        self.choices = [
            ChoiceSampler(index, served, each, prompt, body, structure, constraint, threshold)
            for index, each in enumerate(requests)
        ]
        self._prompt_tokens = len(request.prompt)

    async def chunks(self) -> AsyncGenerator[Json, None]:
        """The reply as it is written. The last chunk has the usage alone."""
        for choice in self.choices:
            async with aclosing(choice.deltas(live=True)) as pieces:
                async for piece in pieces:
                    yield self._head | {"choices": [piece]} | verdict_of(piece)
        yield self._head | {"choices": [], "usage": self._usage()}

    async def held_chunks(self) -> list[Json]:
        """The chunks once the reply is whole, so that each has the verdict."""

        async def finish(choice: ChoiceSampler | WholeChoice) -> list[Json]:
            pieces = [piece async for piece in choice.deltas(live=False)]
            return [piece | verdict_of(pieces[-1]) for piece in pieces]

        choices = await map_bounded(finish, self.choices, len(self.choices))
        held = self._head | verdict_of(choices[0][0])
        chunks = [held | {"choices": [piece]} for pieces in choices for piece in pieces]
        return [*chunks, held | {"choices": [], "usage": self._usage()}]

    def _usage(self) -> Json:
        return _usage(self._prompt_tokens, sum(choice.length for choice in self.choices))


def head(model: str, answered_by: str) -> Json:
    """What all the chunks of a new reply share."""
    return {
        "id": f"chatcmpl-{secrets.token_hex(12)}",
        "object": "chat.completion.chunk",
        "created": int(time.time()),
        "model": model,
        "answered_by": answered_by,
    }


def completion_of(reply: Reply, model: str, answered_by: str, count: int = 1) -> Json:
    """A provider's reply as a whole chat completion, in which it is each of `count` choices."""
    message = reply.message(f"call_{secrets.token_hex(8)}")
    finish: str = "tool_calls" if reply.tool_calls and reply.finish == "stop" else reply.finish
    if finish == "refusal":
        message, finish = {"role": "assistant", "content": "", "refusal": reply.text}, "content_filter"
    elif reply.tool_calls:
        message["content"] = reply.text or None
    choice = {"message": message, "logprobs": None, "finish_reason": finish}
    return head(model, answered_by) | {
        "object": WHOLE,
        "choices": [{"index": index, **choice} for index in range(count)],
        "usage": _usage(reply.input_tokens or 0, reply.output_tokens or 0),
    }


def chunks_of(whole: Json) -> Iterator[Json]:
    """A whole chat completion as a stream."""
    shared = {key: value for key, value in whole.items() if key != "usage"}
    shared["object"] = "chat.completion.chunk"
    for index, choice in enumerate(whole["choices"]):
        for delta in [{"role": "assistant", "content": ""}, *last_deltas(choice["message"]), {}]:
            ending = {key: None if delta else choice.get(key) for key in ("logprobs", "finish_reason")}
            yield shared | {"choices": [{"index": index, "delta": delta, **ending}]}
    yield shared | {"choices": [], "usage": whole.get("usage")}


def assemble(chunks: Sequence[Json]) -> Json:
    """The chat completion that a stream's chunks add up to. A whole one stays as it is."""
    if chunks[-1].get("object") == WHOLE:
        return chunks[-1]
    choices: dict[int, Json] = {}
    calls: dict[tuple[int, int], Json] = {}
    for piece in (piece for chunk in chunks for piece in chunk["choices"]):
        index, delta = piece.get("index", 0), piece.get("delta") or {}
        empty = {"message": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        choice = choices.setdefault(index, {"index": index, **empty})
        message = choice["message"]
        for key in filter(delta.get, ("content", "reasoning_content", "refusal")):
            message[key] = (message.get(key) or "") + delta[key]
        for part in delta.get("tool_calls") or ():  # other servers send a call in parts
            if (place := (index, part.get("index", len(calls)))) not in calls:
                function = {"name": "", "arguments": ""}
                calls[place] = {"id": part.get("id"), "type": "function", "function": function}
                message.setdefault("tool_calls", []).append(calls[place])
                message["content"] = message["content"] or None
            for key in ("name", "arguments"):
                calls[place]["function"][key] += (part.get("function") or {}).get(key) or ""
        if piece.get("logprobs"):
            choice["logprobs"] = choice["logprobs"] or {"content": [], "refusal": None}
            choice["logprobs"]["content"] += piece["logprobs"].get("content") or ()
        choice |= {
            "finish_reason": piece.get("finish_reason") or choice["finish_reason"],
            **verdict_of(piece),
        }
    return chunks[-1] | {"object": WHOLE, "choices": list(choices.values())} | verdict_of(choices[0])


def verdict_of(reply: Mapping[str, Any]) -> Json:
    return {key: reply[key] for key in ("confidence", "accepted") if key in reply}


def _usage(read: int, written: int) -> Json:
    return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
