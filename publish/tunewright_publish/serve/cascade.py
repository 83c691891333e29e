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

from pydantic import ValidationError

from tunewright import Episode, Example, InputError, Reply, Ungraded
from tunewright.base.text import fold_text, split_thought
from tunewright.chat.openai import normalize
from tunewright.play.json_values import json_fields
from tunewright.providers.http import read_completion
from tunewright.tuned.model import TunedModel
from tunewright_publish.serve.checks import fitted, respelled
from tunewright_publish.serve.completion import (
    WHOLE,
    ChatCompletion,
    Json,
    assemble,
    chunks_of,
    completion_of,
    verdict_of,
)
from tunewright_publish.serve.distilled import DistilledCompletion, asked_structure, read_request
from tunewright_publish.serve.errors import Refusal
from tunewright_publish.serve.fallback import Fallback
from tunewright_publish.serve.models import Models
from tunewright_publish.serve.monitoring import Alarms, Metrics
from tunewright_publish.serve.options import ServeOptions
from tunewright_publish.serve.record import Record

log = logging.getLogger(__name__)
T = TypeVar("T")
Chunks = AsyncGenerator[Json, None]

NO_VERDICT = {"confidence": None, "accepted": None}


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
        self.alarms = Alarms(models, options.fallback, record, self.metrics)
        self._audits: set[asyncio.Task[None]] = set()
        self._spent: dict[str, Spent] = {}
        self._warned: set[str] = set()
        # Work that a client can make long gets a thread each, so that it holds up no other client.
        self._threads = ThreadPoolExecutor(options.max_requests, "request")
        for name in models.names[1:]:  # the first is the base model
            self._introduce(name)

    @property
    def forwards(self) -> bool:
        """Whether the server stands in for the fallback, and so passes on what is no adapter's job."""
        return self.fallback is not None and bool(self.models.distilled or not self.models.names)

    @property
    def names(self) -> list[str]:
        """The models that the server lists."""
        return [*self.models.names, *([self.fallback.model] if self.fallback and self.forwards else [])]

    async def begin(self, sent: Json, probabilities: bool = False) -> ChatCompletion | None:
        """Read a request, and refuse it if it cannot be answered. None is one that is only forwarded."""
        greedy = self.options.greedy
        return await self._in_thread(read_request, sent, self.models, greedy, self.forwards, probabilities)

    async def whole(self, sent: Json, completion: ChatCompletion | None) -> Json:
        return assemble([chunk async for chunk in self.chunks(sent, completion)])

    async def chunks(self, sent: Json, completion: ChatCompletion | None) -> Chunks:
        """The reply's chunks. One that may yet be replaced is held back until it is whole."""
        started, accepted = time.perf_counter(), False
        name = completion.body.model if completion else str(self.options.fallback)
        self.metrics.count(name, requests=1)
        async with aclosing(self._reply(completion) if completion else self._forward(sent)) as values:
            async for value in values:
                accepted = accepted or bool(value.get("accepted"))
                for chunk in chunks_of(value) if value["object"] == WHOLE and sent.get("stream") else [value]:
                    yield _with_verdict(chunk)
        self.metrics.count(name, accepted=accepted)
        self.metrics.latency.labels(name, value["answered_by"]).observe(time.perf_counter() - started)

    async def close(self, seconds: float) -> None:
        if self._audits:
            await asyncio.wait(self._audits, timeout=seconds)
        for audit in self._audits:
            audit.cancel()
        if self.fallback:
            await self.fallback.close()
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _introduce(self, name: str) -> None:
        """Give an adapter its record, and say what will watch its bound."""
        tuned = self.models.get(name)
        teacher = tuned.record.calibration and tuned.record.calibration.teacher
        if self.record:
            self.record.of(name, tuned)
        if not (self.fallback and teacher) or self.alarms.sounds(name, tuned):
            return
        if not self.alarms.bound(tuned):
            log.info(
                f"The bound of '{name}' is on agreement with {teacher}, so this fallback cannot test it."
            )
        elif not self.options.audit:
            log.info(f"Nothing checks that the bound of '{name}' still holds. For that, add --audit 0.05.")

    async def _reply(self, completion: ChatCompletion) -> Chunks:
        if completion.served.threshold is None or not (self.fallback and self.fallback.takes(completion)):
            chunks = completion.chunks() if completion.body.stream else _each(await completion.held_chunks())
        else:
            # No threshold holds for another job than the adapter's, so the adapter is not asked for one.
            held = await completion.held_chunks() if completion.is_own_job else []
            own, audit = await self._decide(completion, assemble(held)) if held else (NO_VERDICT, False)
            if own["accepted"]:
                chunks = _each(held)
            elif isinstance(completion, DistilledCompletion):
                chunks = self._forward(completion.sent, completion, own, audit)
            else:
                chunks = _each([await self._defer(completion, own, audit)])
        async with aclosing(chunks):
            async for chunk in chunks:
                yield chunk

    async def _decide(self, completion: ChatCompletion, own: Json) -> tuple[Json, bool]:
        """The adapter's reply with its last verdict, and whether the request is drawn for the audit."""
        name = completion.body.model
        # Drawn whatever the confidence, so that the audited rows are a fair sample of all requests.
        audit = random.random() < self.options.audit
        if audit and len(self._audits) >= self.options.max_requests:
            audit = False
            self.metrics.count(name, audits_skipped=1)
        accepted = own["accepted"] and not self.alarms.sounds(name, completion.served)
        if accepted and isinstance(completion, DistilledCompletion):
            accepted = await self._in_thread(completion.can_stand, read_completion(own, name))
        if not accepted:
            return own | {"accepted": False}, audit
        if audit:
            self._audits.add(task := asyncio.create_task(self._audit(completion, own)))
            task.add_done_callback(self._audits.discard)
        else:
            spent = self._spent.get(name)
            saved = spent.tokens / spent.calls if spent else own["usage"]["total_tokens"]
            self.metrics.count(name, fallback_tokens_saved=saved)
        return own, audit

    async def _audit(self, completion: ChatCompletion, own: Json) -> None:
        assert self.fallback is not None
        name, tuned = completion.body.model, completion.served
        try:
            reply, fits = await self._read(completion, await self.fallback.audit(completion))
        except Ungraded as error:
            self._failed(name, error)
            return
        disagrees = not await self._in_thread(_agree, tuned, read_completion(own, name), reply)
        self.alarms.observe(name, tuned, disagrees)
        self._keep(
            completion, own, reply, fits, audit=True, disagrees=disagrees, bound=self.alarms.bound(tuned)
        )
        self.metrics.count(name, audited=1, audit_disagreements=disagrees)

    async def _defer(self, completion: ChatCompletion, own: Json, audit: bool) -> Json:
        """The fallback's reply to a request for an adapter, which must be one that the adapter could give."""
        assert self.fallback is not None
        name = completion.body.model
        self.metrics.count(name, deferred=1)
        try:
            reply, fits = await self._read(completion, await self.fallback.answer(completion))
            self._keep(completion, own, reply, fits, audit=audit)
            # The finish reason tells the caller of a refusal, and of an answer that was cut off.
            if not (
                fits
                or reply.finish == "refusal"
                or (reply.finish == "length" and (reply.text or reply.tool_calls))
            ):
                raise Ungraded("its answer is empty, or does not have the form that was asked for")
        except Ungraded as error:
            why = (
                "is not confident of its reply"
                if completion.is_own_job
                else "is not calibrated for this request"
            )
            raise self._failed(name, error, f"'{name}' {why}, and the") from None
        return completion_of(reply, name, self.fallback.name, len(completion.choices)) | verdict_of(own)

    async def _forward(
        self,
        sent: Json,
        completion: ChatCompletion | None = None,
        own: Json = NO_VERDICT,
        audit: bool = False,
    ) -> Chunks:
        """The fallback's reply to a request as it was sent, as the fallback gives it."""
        assert self.fallback is not None
        name = completion.body.model if completion else self.fallback.name
        self.metrics.count(name, deferred=1)
        if sent["model"] not in self.names:
            self._warn_once(
                f"Requests for other models than {self.fallback.model} are answered by that one too."
            )
        values: list[Json] = []
        ending: list[
            Json
        ] = []  # held back until it is recorded, as a client may hang up at the finish reason
        try:
            async with aclosing(self.fallback.forward(sent)) as forwarded:
                async for value in forwarded:
                    values.append(value := value | verdict_of(own))
                    if (
                        ending
                        or value["object"] == WHOLE
                        or any(c.get("finish_reason") for c in value["choices"])
                    ):
                        ending.append(value)
                    else:
                        yield value
            reply = _forwarded_reply(values if ending else [])
        except Ungraded as error:
            raise self._failed(name, error) from None
        if completion:
            self._keep(completion, own, *await self._read(completion, reply), audit=audit)
        else:
            await self._keep_forwarded(sent, reply)
        for value in ending:
            yield value

    async def _read(self, completion: ChatCompletion, reply: Reply) -> tuple[Reply, bool]:
        """The fallback's reply, in the adapter's spelling if it fits, and whether it can be learned from."""
        reply = self._counted(completion.body.model, reply)
        answer = await self._in_thread(fitted, reply, completion.structure, completion.body.stops)
        if answer is None and completion.structure.is_own and (shape := completion.served.shape):
            answer = await self._in_thread(fitted, respelled(reply, shape), completion.structure, ())
        if answer is None and isinstance(completion, DistilledCompletion):  # it may be a new label
            answer = await self._in_thread(fitted, reply, completion.asked, ())
        return answer or reply, bool(answer)

    def _keep(self, completion: ChatCompletion, own: Json, reply: Reply, fits: bool, **facts: Any) -> None:
        if not (self.record and completion.is_own_job):
            return
        name, tuned = completion.body.model, completion.served
        facts = {"labelled_by": self.options.fallback, "adapter": name, **verdict_of(own), **facts}
        facts["prediction"] = own["choices"][0]["message"]["content"]
        posed = {"messages": completion.messages, "tools": completion.structure.tools}
        self.record.of(name, tuned).append(
            completion.sent if tuned.record.replaces else posed, reply, fits, facts
        )

    async def _keep_forwarded(self, sent: Json, reply: Reply) -> None:
        """A recording proxy keeps every request. Beside adapters, the record is for their jobs alone."""
        reply = self._counted(str(self.options.fallback), reply)
        if not self.record or self.models.names:
            return
        try:
            fits = await self._in_thread(lambda: fitted(reply, asked_structure(sent), ()))
            self.record.append(sent, reply, bool(fits), {"labelled_by": self.options.fallback})
        except (ValidationError, InputError, Refusal):
            self._warn_once(
                "Requests that no adapter could learn, such as those with images, are not recorded."
            )

    def _counted(self, name: str, reply: Reply) -> Reply:
        """Count the tokens of a reply of the fallback, and return it without its thoughts."""
        if tokens := (reply.input_tokens or 0) + (reply.output_tokens or 0):
            spent = self._spent.setdefault(name, Spent())
            spent.calls, spent.tokens = spent.calls + 1, spent.tokens + tokens
            self.metrics.count(name, fallback_tokens=tokens)
        return replace(reply, text=split_thought(reply.text)[1].strip())

    def _failed(self, name: str, error: Ungraded, opening: str = "The") -> Refusal:
        log.warning(f"The fallback failed: {error}.")
        self.metrics.count(name, fallback_errors=1)
        return Refusal(
            502, "fallback_unavailable", f"{opening} fallback {self.options.fallback} failed: {error}."
        )

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            log.warning(message)

    async def _in_thread(self, work: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.wrap_future(self._threads.submit(work, *arguments))


def _agree(tuned: TunedModel, own: Reply, other: Reply) -> bool:
    """Whether the adapter's reply would be right if the other were its target, as in its calibration."""
    if shape := tuned.shape:
        episodes = (Episode(Example("audit"), [normalize(reply.message())]) for reply in (own, other))
        try:
            return shape.agree(*map(shape.reply_text, episodes))
        except (InputError, Ungraded):  # a call's arguments or the other's number cannot be read
            return False
    return bool(_meaning(own) == _meaning(other))


def _meaning(reply: Reply) -> Any:
    """What two answers share if they are the same but for their spelling."""
    calls = [(name, json_fields(arguments)) for name, arguments in reply.tool_calls]
    return calls or json_fields(reply.text) or fold_text(reply.text)


async def _each(values: list[Json]) -> Chunks:
    for value in values:
        yield value


def _with_verdict(chunk: Json) -> Json:
    """Each choice has a verdict, which for a reply of the fallback is that of the whole."""
    return chunk | {"choices": [verdict_of(chunk) | choice for choice in chunk["choices"]]}


def _forwarded_reply(values: list[Json]) -> Reply:
    with suppress(LookupError, TypeError, AttributeError):
        return read_completion(assemble(values), "it")
    raise Ungraded("its reply broke off, or is not a model's reply")
