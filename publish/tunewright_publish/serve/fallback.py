"""The larger model behind a cascade: what it is sent, and whose turn it is."""

import asyncio
import inspect
import time
from collections.abc import Sequence
from concurrent.futures import Executor

from tunewright import Context, JsonSchema, Message, Reply, TunewrightError, Ungraded
from tunewright.chat.constraints import constraint_instructions
from tunewright.chat.local import LocalModel
from tunewright.chat.openai import plain_message
from tunewright.providers.client import ProviderClient
from tunewright.providers.http import HttpProvider
from tunewright.providers.provider import ChatProvider, Role
from tunewright_publish.serve.completion import ChatCompletion, Json

DEFAULTS = {"retries": 1, "max_wait": 5}  # a caller is waiting, and its client tries again by itself
PASSED_ON = (
    *("response_format", "max_tokens", "max_completion_tokens", "stop", "temperature", "top_p", "seed"),
    *("frequency_penalty", "presence_penalty", "reasoning_effort", "verbosity"),
)
PASSED_WITH_TOOLS = ("tools", "tool_choice", "parallel_tool_calls")
AUDIT_POLL, AUDIT_PAUSE = 0.02, 5  # seconds that audits wait for a free slot, and after a call has failed


class Fallback:
    """Its answers are never cached. Audits take at most half of its slots, and only those that are free."""

    def __init__(self, context: Context, name: str, url: str | None) -> None:
        values = DEFAULTS | context.settings.section("fallback")
        self._client = client = context.provider(ProviderClient, name, Role("fallback", url), values)
        self.name, self._provider, self._options = name, client.provider, client.options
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

    async def answer(self, completion: ChatCompletion) -> Reply:
        """The reply to a client's request. Raises Ungraded."""
        timeout, arrived = self._options.timeout, time.monotonic()
        # With a back-off of its own, one caller's failure makes no other wait.
        client = ProviderClient(self.name, self._provider, self._options, self._client.usage)
        try:
            async with self._slots:
                # A wait for a slot counts only while the fallback answers nobody.
                if timeout and time.monotonic() - max(arrived, self._answered_at) >= timeout:
                    raise TimeoutError
                async with asyncio.timeout(timeout):
                    reply = await client.send(self._request(completion))
                self._answered_at = time.monotonic()
                return reply
        except TimeoutError:
            raise Ungraded("it timed out (fallback.timeout)") from None
        except TunewrightError as error:
            raise Ungraded(str(error).rstrip(".")) from None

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

    def _is_struggling(self) -> bool:
        if (retries := self._client.usage.retries) > self._retries_seen:
            self._retries_seen, self._paused_until = retries, time.monotonic() + AUDIT_PAUSE
        return time.monotonic() < self._paused_until

    def _request(self, completion: ChatCompletion) -> Json:
        sent, structure = completion.sent, completion.structure
        keys = PASSED_ON + PASSED_WITH_TOOLS * bool(sent.get("tools"))
        request = {key: sent[key] for key in keys if sent.get(key) is not None}
        if "max_tokens" in self._options.model_fields_set and (cap := self._options.max_tokens):
            request["max_completion_tokens"] = request["max_tokens"] = min(completion.body.limit or cap, cap)
        if structure.forced and not isinstance(self._provider, HttpProvider):  # it cannot be made to call one
            constraint = structure.constraint
            assert isinstance(constraint, JsonSchema)
            form = {"type": "json_schema", "json_schema": {"name": "call", "schema": constraint.schema}}
            request = {key: request[key] for key in PASSED_ON if key in request} | {"response_format": form}
        return request | {"messages": _messages(completion)}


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
