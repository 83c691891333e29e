"""The larger model behind a cascade: what it is sent, and whose turn it is."""

import asyncio
import inspect
import json
import time
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from concurrent.futures import Executor
from contextlib import aclosing, asynccontextmanager, nullcontext, suppress
from typing import Any

import httpx2

from tunewright import Context, InputError, JsonSchema, Message, Reply, TunewrightError, Ungraded
from tunewright.chat.constraints import constraint_instructions
from tunewright.chat.local import LocalModel
from tunewright.chat.openai import plain_message
from tunewright.providers.client import ProviderClient
from tunewright.providers.http import LIMIT_NAMES, HttpProvider, token_counts
from tunewright.providers.provider import ChatProvider, JudgeOptions, Role
from tunewright_publish.serve.completion import WHOLE, ChatCompletion, Json, completion_of, head
from tunewright_publish.serve.errors import Refusal

DEFAULTS = {"retries": 1, "max_wait": 5}  # a caller is waiting, and its client tries again by itself
PASSED_ON = (
    *("response_format", "max_tokens", "max_completion_tokens", "stop", "temperature", "top_p", "seed"),
    *("frequency_penalty", "presence_penalty", "reasoning_effort", "verbosity"),
)
PASSED_WITH_TOOLS = ("tools", "tool_choice", "parallel_tool_calls")
FORWARD_TIMEOUT = 3600  # seconds. The program has a limit of its own, and its hanging up ends the call.
AUDIT_POLL, AUDIT_PAUSE = 0.02, 5  # seconds that audits wait for a free slot, and after a call has failed


class Fallback:
    """Its answers are never cached. Audits take at most half of its slots, and only those that are free."""

    def __init__(self, context: Context, name: str, url: str | None) -> None:
        given = context.settings.section("fallback")
        values = DEFAULTS | {"timeout": FORWARD_TIMEOUT} | given  # the connections get the longer limit
        self._client = client = context.provider(ProviderClient, name, Role("fallback", url), values)
        self.name, self._provider, self._options = name, client.provider, client.options
        usual = (
            {} if "timeout" in given else {"timeout": type(client.options).model_fields["timeout"].default}
        )
        self._answer_options = client.options.model_copy(update=usual)
        self.model = client.options.model
        self._slots = asyncio.Semaphore(client.options.concurrency)
        self._audit_slots = asyncio.Semaphore(max(client.options.concurrency // 2, 1))
        self._answered_at = self._paused_until = 0.0
        self._retries_seen = 0

    def load(self, model_thread: Executor) -> None:
        """Load a local model, in the thread that runs models."""
        if isinstance(model := getattr(self._provider, "model", None), LocalModel):
            model.batcher.executor = model_thread

    def takes(self, completion: ChatCompletion) -> bool:
        """A provider of text alone cannot choose among tools."""
        structure = completion.structure
        return isinstance(self._provider, ChatProvider) or structure.forced or not structure.functions

    def check_not_at(self, url: str) -> None:
        """A shell that points a program at the server points the server's own OpenAI client there too."""
        theirs = str(getattr(self._provider, "identity", "")).replace("//localhost:", "//127.0.0.1:")
        if theirs.startswith(url.replace("//0.0.0.0:", "//127.0.0.1:")):
            raise InputError(
                f"The fallback's address is this server's own, {url}. Set OPENAI_BASE_URL for your program "
                "alone, or give another --fallback-url."
            )

    async def answer(self, completion: ChatCompletion) -> Reply:
        """The reply to a client's request. Raises Ungraded."""
        async with self._turn(self._slots, self._answer_options) as client:
            return await client.send(self._request(completion))

    async def forward(self, sent: Json) -> AsyncGenerator[Json, None]:
        """The reply to a request as it was sent, in chunks or whole. Raises Ungraded or Refusal."""
        options, provider = self._options, self._provider
        chosen = options.model_dump(include={"temperature", "reasoning_effort"}, exclude_unset=True)
        body = chosen | self._capped(sent) | {"model": options.model}
        # The program called its model as often as it liked, so only the user's own limit holds it back.
        slots = self._slots if "concurrency" in options.model_fields_set else None
        async with self._turn(slots, options) as client:
            if not isinstance(provider, HttpProvider) or provider.translates:
                reply = await client.send({k: v for k, v in body.items() if not k.startswith("stream")})
                response = None
            else:
                response = await client.forward(body)
        if response is None:
            yield completion_of(reply, options.model, self.name, sent.get("n") or 1)
            return
        shared = head(options.model, self.name)
        async with aclosing(response):
            if response.status_code != 200:
                raise self._refusal(response)
            async for value in _values(response):
                read, written = token_counts(value, "prompt_tokens", "completion_tokens")
                client.usage.input_tokens += read or 0
                client.usage.output_tokens += written or 0
                yield shared | value | {"answered_by": self.name}

    async def audit(self, completion: ChatCompletion) -> Reply:
        """As `answer`, once no deferral is waiting and the fallback has lately refused no call."""
        async with self._audit_slots:
            while self._slots.locked() or self._is_struggling():
                await asyncio.sleep(AUDIT_POLL)
            return await self.answer(completion)

    async def close(self) -> None:
        """Its connections belong to the server's event loop, and must be closed there."""
        if inspect.isawaitable(closing := getattr(self._provider, "close", lambda: None)()):
            await closing

    @asynccontextmanager
    async def _turn(
        self, slots: asyncio.Semaphore | None, options: JudgeOptions
    ) -> AsyncIterator[ProviderClient]:
        """A client for one call. With a back-off of its own, one caller's failure makes no other wait."""
        timeout, arrived = options.timeout, time.monotonic()
        try:
            async with slots or nullcontext():
                # A wait for a slot counts only while the fallback answers nobody.
                if timeout and time.monotonic() - max(arrived, self._answered_at) >= timeout:
                    raise TimeoutError
                async with asyncio.timeout(timeout):
                    yield ProviderClient(self.name, self._provider, options, self._client.usage)
                self._answered_at = time.monotonic()
        except TimeoutError:
            raise Ungraded("it timed out (fallback.timeout)") from None
        except TunewrightError as error:
            raise Ungraded(str(error).rstrip(".")) from None

    def _refusal(self, response: Any) -> Refusal:
        """The fallback's own refusal, so that the program deals with it as it always has."""
        assert isinstance(self._provider, HttpProvider)
        refusal = Refusal(response.status_code, "fallback_refused", str(self._provider.error(response)))
        with suppress(ValueError, LookupError, TypeError, AttributeError):
            error = response.json()["error"]
            refusal.code, refusal.param = error.get("code") or refusal.code, error.get("param")
        if response.status_code == 429:
            self._paused_until = time.monotonic() + AUDIT_PAUSE
            refusal.headers = {"Retry-After": response.headers.get("retry-after", "1")}
        return refusal

    def _capped(self, request: Json) -> Json:
        """The request within the token limit that the user has set for the fallback, if any."""
        if "max_tokens" not in self._options.model_fields_set or not (cap := self._options.max_tokens):
            return request
        own = getattr(self._provider, "limit_name", "max_tokens")
        names = [name for name in LIMIT_NAMES if request.get(name)] or [own]
        return request | {name: min(request.get(name) or cap, cap) for name in names}

    def _is_struggling(self) -> bool:
        if (retries := self._client.usage.retries) > self._retries_seen:
            self._retries_seen, self._paused_until = retries, time.monotonic() + AUDIT_PAUSE
        return time.monotonic() < self._paused_until

    def _request(self, completion: ChatCompletion) -> Json:
        sent, structure = completion.sent, completion.structure
        keys = PASSED_ON + PASSED_WITH_TOOLS * bool(sent.get("tools"))
        request = self._capped({key: sent[key] for key in keys if sent.get(key) is not None})
        if completion.served.record.replaces:
            return request | {"messages": sent["messages"]}
        if structure.forced and not isinstance(self._provider, HttpProvider):  # it cannot be made to call one
            constraint = structure.constraint
            assert isinstance(constraint, JsonSchema)
            form = {"type": "json_schema", "json_schema": {"name": "call", "schema": constraint.schema}}
            request = {key: request[key] for key in PASSED_ON if key in request} | {"response_format": form}
        return request | {"messages": _messages(completion)}


async def _values(response: Any) -> AsyncIterator[Json]:
    """The chunks in a response. Some servers give a whole reply even where a stream was asked for."""
    try:
        if "event-stream" not in response.headers.get("content-type", ""):
            yield _checked(json.loads(await response.aread())) | {"object": WHOLE}
            return
        # Not by `aiter_lines`, which also splits at Unicode's line separators within a text.
        rest = b""
        async for received in response.aiter_bytes():
            *lines, rest = (rest + received).split(b"\n")
            for data in (line[5:].strip() for line in lines if line.startswith(b"data:")):
                if data == b"[DONE]":
                    return
                yield _checked(json.loads(data))
    except (ValueError, httpx2.HTTPError):
        raise Ungraded("its reply broke off, or is not a model's reply") from None


def _checked(value: Any) -> Json:
    if not (isinstance(value, dict) and isinstance(value.get("choices"), list)):
        raise ValueError
    return value


def _messages(completion: ChatCompletion) -> Sequence[Message]:
    """The client's messages. The adapter learned its prompt and format, and the larger model is told them."""
    messages = list(completion.messages if completion.is_own_job else completion.sent["messages"])
    own = messages[:1] if messages[0]["role"] in ("system", "developer") else []
    told = [] if own else [completion.served.system_prompt]
    if completion.structure.is_own and completion.structure.text:
        told.append(constraint_instructions(completion.structure.text))
    if not any(told):
        return messages
    texts = [*(plain_message(message)["content"] for message in own), *filter(None, told)]
    return [{"role": "system", "content": "\n\n".join(texts)}, *messages[len(own) :]]
