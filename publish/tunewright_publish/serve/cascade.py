"""Who answers a request: the adapter where it is confident, and otherwise the larger model."""

import asyncio
import logging
import random
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Counter, Histogram

from tunewright.base.text import fold_text
from tunewright.play.json_values import json_fields
from tunewright_publish.serve.completion import ChatCompletion, Json, as_chunks, usage, verdict_of
from tunewright_publish.serve.errors import Refusal
from tunewright_publish.serve.fallback import Answer, Fallback, FallbackDown
from tunewright_publish.serve.models import Models
from tunewright_publish.serve.options import ServeOptions

log = logging.getLogger(__name__)


COUNTERS = {
    "requests": "Requests that a model has begun to answer.",
    "accepted": "Replies at or above the adapter's threshold.",
    "deferred": "Requests that were handed to the fallback.",
    "fallback_errors": "Calls to the fallback that failed, audits included.",
    "fallback_tokens": "Tokens that the fallback read and wrote, audits included.",
    "fallback_tokens_saved": "An estimate of the fallback's tokens for the requests that it never saw.",
    "audited": "Accepted replies that were compared with the fallback's.",
    "audit_disagreements": "Audited replies that differed from the fallback's.",
}


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        self._counters = {
            name: Counter(f"tunewright_{name}", meaning, ["model"], registry=self.registry)
            for name, meaning in COUNTERS.items()
        }
        self.latency = Histogram(
            "tunewright_request_seconds",
            "The time until a reply was whole.",
            ["model", "answered_by"],
            registry=self.registry,
        )

    def count(self, model: str, **amounts: float) -> None:
        """Every counter is touched, so that a ratio has both its parts from the first request on."""
        for name, counter in self._counters.items():
            counter.labels(model).inc(amounts.get(name, 0))


@dataclass
class Spent:
    """The fallback's calls for one adapter that came with a count of tokens."""

    calls: int = 0
    tokens: int = 0


class Cascade:
    def __init__(self, models: Models, options: ServeOptions, fallback: Fallback | None) -> None:
        self.models = models
        self.options = options
        self.fallback = fallback
        self.metrics = Metrics()
        self._audits: set[asyncio.Task[None]] = set()
        self._spent: dict[str, Spent] = {}

    async def whole(self, completion: ChatCompletion) -> Json:
        started, name = time.perf_counter(), completion.body.model
        self.metrics.count(name, requests=1)
        reply = await completion.whole()
        self.metrics.count(name, accepted=bool(reply["accepted"]))
        if self._may_defer(completion):
            # Drawn whatever the confidence, so that the audited rows are a fair sample of all requests.
            audit = random.random() < self.options.audit
            if reply["accepted"]:
                self._accept(completion, reply, audit)
            else:
                reply = await self._defer(completion, reply, audit)
        self.metrics.latency.labels(name, reply["answered_by"]).observe(time.perf_counter() - started)
        return reply

    async def chunks(self, completion: ChatCompletion) -> AsyncGenerator[Json, None]:
        """A reply that may yet be replaced is held back until it is whole."""
        if self._may_defer(completion):
            for chunk in as_chunks(await self.whole(completion)):
                yield chunk
            return
        started, name, accepted = time.perf_counter(), completion.body.model, False
        self.metrics.count(name, requests=1)
        async with aclosing(completion.chunks()) as chunks:
            async for chunk in chunks:
                accepted = accepted or bool(chunk.get("accepted"))
                yield chunk
        self.metrics.count(name, accepted=accepted)
        self.metrics.latency.labels(name, name).observe(time.perf_counter() - started)

    async def close(self, seconds: float) -> None:
        if self._audits:
            await asyncio.wait(self._audits, timeout=seconds)
        if self.fallback:
            await self.fallback.close()

    def _may_defer(self, completion: ChatCompletion) -> bool:
        """The fallback is sent text alone, so it cannot choose among tools or read their results."""
        structure = completion.structure
        uses_tools = any(
            m["role"] in ("tool", "function") or m.get("tool_calls") for m in completion.messages
        )
        free_to_call = structure.tools and not structure.forced
        return (
            bool(self.fallback)
            and completion.served.threshold is not None
            and not (uses_tools or free_to_call)
        )

    def _accept(self, completion: ChatCompletion, reply: Json, audit: bool) -> None:
        name = completion.body.model
        if not audit:
            spent = self._spent.get(name)
            saved = spent.tokens / spent.calls if spent else reply["usage"]["total_tokens"]
            self.metrics.count(name, fallback_tokens_saved=saved)
        elif len(self._audits) >= self.options.max_requests:
            self.metrics.count(name, fallback_errors=1)
        else:
            self._audits.add(task := asyncio.create_task(self._audit(completion, reply)))
            task.add_done_callback(self._audits.discard)

    async def _audit(self, completion: ChatCompletion, reply: Json) -> None:
        with suppress(FallbackDown):
            answer = await self._ask(completion, reply, audit=True)
            differs = not _same(completion.choices[0].text, answer.text)
            self.metrics.count(completion.body.model, audited=1, audit_disagreements=differs)

    async def _defer(self, completion: ChatCompletion, own: Json, audit: bool) -> Json:
        assert self.fallback is not None
        self.metrics.count(completion.body.model, deferred=1)
        try:
            answer = await self._ask(completion, own, audit)
        except FallbackDown as error:
            said = (
                f"'{completion.body.model}' is not confident of its reply ({own['confidence']:.3g}), and the "
                f"fallback {self.fallback.name} failed: {error}."
            )
            raise Refusal(502, "fallback_unavailable", said) from None
        called = (
            completion.structure.forced and answer.fits and completion.structure.call(answer.text, own["id"])
        )
        finish = {"stop": "tool_calls" if called else "stop", "length": "length", "refusal": "content_filter"}
        choice = {
            "message": called or {"role": "assistant", "content": answer.text},
            "logprobs": None,
            "finish_reason": finish[answer.reply.finish],
            **verdict_of(own),
        }
        return own | {
            "answered_by": self.fallback.name,
            "choices": [{"index": index, **choice} for index in range(len(own["choices"]))],
            "usage": usage(answer.reply.input_tokens or 0, answer.reply.output_tokens or 0),
        }

    async def _ask(self, completion: ChatCompletion, own: Json, audit: bool) -> Answer:
        assert self.fallback is not None
        name = completion.body.model
        try:
            answer = await self.fallback.answer(completion.messages, completion.structure.constraint)
        except FallbackDown as error:
            log.warning(f"The fallback failed: {error}.")
            self.metrics.count(name, fallback_errors=1)
            raise
        if tokens := (answer.reply.input_tokens or 0) + (answer.reply.output_tokens or 0):
            spent = self._spent.setdefault(name, Spent())
            spent.calls, spent.tokens = spent.calls + 1, spent.tokens + tokens
            self.metrics.count(name, fallback_tokens=tokens)
        facts = {"adapter": name, "prediction": completion.choices[0].text, **verdict_of(own), "audit": audit}
        self.fallback.keep(completion.messages, answer, facts)
        return answer


def _same(one: str, other: str) -> bool:
    return fold_text(one) == fold_text(other) or json_fields(one) == json_fields(other) is not None
