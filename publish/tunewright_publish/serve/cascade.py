"""Who answers a request: the adapter where it is confident, and otherwise the larger model."""

import asyncio
import logging
import random
import time
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, suppress
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from prometheus_client import CollectorRegistry, Counter, Histogram

from tunewright import Message, Reply, Ungraded
from tunewright.base.text import fold_text, split_thought
from tunewright.play.json_values import json_fields
from tunewright_publish.serve.checks import fitted
from tunewright_publish.serve.completion import ChatCompletion, Json, assemble, verdict_of
from tunewright_publish.serve.errors import Refusal
from tunewright_publish.serve.fallback import Fallback
from tunewright_publish.serve.models import Models
from tunewright_publish.serve.options import ServeOptions
from tunewright_publish.serve.record import Record

log = logging.getLogger(__name__)
T = TypeVar("T")

COUNTERS = {
    "requests": "Requests that a model has begun to answer.",
    "accepted": "Replies at or above the adapter's threshold.",
    "deferred": "Requests that were handed to the fallback.",
    "fallback_errors": "Calls to the fallback that failed, audits included.",
    "fallback_tokens": "Tokens that the fallback read and wrote, audits included.",
    "fallback_tokens_saved": "An estimate of the fallback's tokens for the requests that it never saw.",
    "audited": "Accepted replies that were compared with the fallback's.",
    "audit_disagreements": "Audited replies that differed from the fallback's.",
    "audits_skipped": "Requests that were drawn for the audit while too many audits were waiting.",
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
    """Answers requests, and keeps the metrics and the record."""

    def __init__(
        self, models: Models, options: ServeOptions, fallback: Fallback | None, record: Record | None
    ) -> None:
        self.models = models
        self.options = options
        self.fallback = fallback
        self.record = record
        self.metrics = Metrics()
        self._audits: set[asyncio.Task[None]] = set()
        self._spent: dict[str, Spent] = {}
        # Work that a client can make long gets a thread each, so that it holds up no other client.
        self._threads = ThreadPoolExecutor(options.max_requests, "request")

    async def begin(self, sent: Json) -> ChatCompletion:
        """Read a request, and refuse it if it cannot be answered."""
        return await self._in_thread(ChatCompletion, sent, self.models, self.options.greedy)

    async def whole(self, completion: ChatCompletion) -> Json:
        return assemble([chunk async for chunk in self.chunks(completion)])

    async def chunks(self, completion: ChatCompletion) -> AsyncGenerator[Json, None]:
        """The reply's chunks. One that may yet be replaced is held back until it is whole."""
        started, name, accepted = time.perf_counter(), completion.body.model, False
        self.metrics.count(name, requests=1)
        async with aclosing(self._reply(completion)) as chunks:
            async for chunk in chunks:
                accepted = accepted or bool(chunk.get("accepted"))
                yield chunk
        self.metrics.count(name, accepted=accepted)
        self.metrics.latency.labels(name, chunk["answered_by"]).observe(time.perf_counter() - started)

    async def close(self, seconds: float) -> None:
        if self._audits:
            await asyncio.wait(self._audits, timeout=seconds)
        for audit in self._audits:
            audit.cancel()
        if self.fallback:
            await self.fallback.close()
        self._threads.shutdown(wait=False, cancel_futures=True)

    async def _reply(self, completion: ChatCompletion) -> AsyncGenerator[Json, None]:
        may_defer = (
            completion.served.threshold is not None and self.fallback and self.fallback.takes(completion)
        )
        if completion.body.stream and not may_defer:
            async with aclosing(completion.chunks()) as chunks:
                async for chunk in chunks:
                    yield chunk
        else:
            for chunk in await (self._decide(completion) if may_defer else completion.held_chunks()):
                yield chunk

    async def _decide(self, completion: ChatCompletion) -> list[Json]:
        """No threshold holds for another job than the adapter's, so the adapter is not asked for one."""
        if not completion.is_own_job:
            return await self._defer(completion, {"confidence": None, "accepted": None}, False)
        name, own = completion.body.model, assemble(chunks := await completion.held_chunks())
        # Drawn whatever the confidence, so that the audited rows are a fair sample of all requests.
        audit = random.random() < self.options.audit
        if audit and len(self._audits) >= self.options.max_requests:
            audit = False
            self.metrics.count(name, audits_skipped=1)
        if not own["accepted"]:
            return await self._defer(completion, own, audit)
        if audit:
            self._audits.add(task := asyncio.create_task(self._audit(completion, own)))
            task.add_done_callback(self._audits.discard)
        else:
            spent = self._spent.get(name)
            saved = spent.tokens / spent.calls if spent else own["usage"]["total_tokens"]
            self.metrics.count(name, fallback_tokens_saved=saved)
        return chunks

    async def _audit(self, completion: ChatCompletion, own: Json) -> None:
        with suppress(Ungraded):
            reply, _ = await self._ask(completion, own, audit=True)
            differs = _meaning(own["choices"][0]["message"]) != _meaning(reply.message())
            self.metrics.count(completion.body.model, audited=1, audit_disagreements=differs)

    async def _defer(self, completion: ChatCompletion, own: Json, audit: bool) -> list[Json]:
        assert self.fallback is not None
        name = completion.body.model
        self.metrics.count(name, deferred=1)
        try:
            reply, fits = await self._ask(completion, own, audit)
            # The finish reason tells the caller of a refusal, and of an answer that was cut off.
            if not (
                fits
                or reply.finish == "refusal"
                or (reply.finish == "length" and (reply.text or reply.tool_calls))
            ):
                self.metrics.count(name, fallback_errors=1)
                raise Ungraded("its answer is empty, or does not have the form that was asked for")
        except Ungraded as error:
            why = (
                "is not confident of its reply"
                if completion.is_own_job
                else "is not calibrated for this request"
            )
            said = f"'{name}' {why}, and the fallback {self.fallback.name} failed: {error}."
            raise Refusal(502, "fallback_unavailable", said) from None
        return completion.chunks_of(reply, self.fallback.name, verdict_of(own))

    async def _ask(self, completion: ChatCompletion, own: Json, audit: bool) -> tuple[Reply, bool]:
        """The fallback's reply, in the adapter's spelling if it fits, and whether it does."""
        assert self.fallback is not None
        name = completion.body.model
        try:
            reply = await (self.fallback.audit if own["accepted"] else self.fallback.answer)(completion)
        except Ungraded as error:
            log.warning(f"The fallback failed: {error}.")
            self.metrics.count(name, fallback_errors=1)
            raise
        if tokens := (reply.input_tokens or 0) + (reply.output_tokens or 0):
            spent = self._spent.setdefault(name, Spent())
            spent.calls, spent.tokens = spent.calls + 1, spent.tokens + tokens
            self.metrics.count(name, fallback_tokens=tokens)
        reply = replace(reply, text=split_thought(reply.text)[1].strip())
        answer = await self._in_thread(fitted, reply, completion.structure, completion.body.stops)
        if self.record and completion.is_own_job:
            facts = {"labelled_by": self.fallback.name, "adapter": name, **verdict_of(own), "audit": audit}
            facts["prediction"] = own["choices"][0]["message"]["content"]
            record = self.record.of(name, completion.served)
            record.append(
                completion.messages, completion.structure.tools, answer or reply, bool(answer), facts
            )
        return answer or reply, bool(answer)

    async def _in_thread(self, work: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.wrap_future(self._threads.submit(work, *arguments))


def _meaning(message: Message) -> Any:
    """What two answers share if they are the same but for their spelling."""
    functions = [call["function"] for call in message.get("tool_calls", ())]
    calls = [(function["name"], json_fields(function["arguments"])) for function in functions]
    return calls or json_fields(message["content"]) or fold_text(message["content"])
