"""Any server with OpenAI's chat API. It uses no SDK, so no OPENAI_ variable can reach that server."""

import re
from collections.abc import Sequence
from typing import Any

import httpx2

from tunewright import Context, InputError, Message, Reply
from tunewright.chat.ollama import check_whole_prompt
from tunewright_plugins.judges.keys import find_key
from tunewright_plugins.judges.options import CompatibleOptions
from tunewright_plugins.judges.wire import Service

VARIABLE = "JUDGE_API_KEY"
EXAMPLE = "such as http://localhost:11434/v1"
UNSUPPORTED = re.compile(r"unsupported|not support", re.IGNORECASE)


class CompatibleJudge:
    """A judge on a server such as Ollama, vLLM, llama.cpp or a gateway."""

    def __init__(self, options: CompatibleOptions, context: Context) -> None:
        url = _chat_url(context.settings.judge_url)
        key, _ = find_key(VARIABLE, context.settings)
        self.options = options
        self.url = self.identity = str(url)
        self.service = Service(f"the judge at {url.netloc.decode()}", VARIABLE, key)
        self.client = httpx2.AsyncClient(
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=options.timeout,
            limits=httpx2.Limits(max_connections=options.concurrency),
        )
        self._limit_name = "max_tokens"
        self._temperature = options.temperature

    async def complete(self, messages: Sequence[Message]) -> Reply:
        """Make one call."""
        return await self.complete_within(messages, self.options.max_tokens)

    async def complete_within(self, messages: Sequence[Message], max_tokens: int | None) -> Reply:
        """Make one call, with this token limit."""
        settings = {self._limit_name: max_tokens, "temperature": self._temperature, **self.options.effort()}
        request: dict[str, Any] = {"model": self.options.model, "messages": list(messages)}
        request |= {name: value for name, value in settings.items() if value is not None}
        try:
            response = await self.client.post(self.url, json=request)
        except httpx2.HTTPError as error:
            raise self.service.unreachable(isinstance(error, httpx2.TimeoutException)) from None
        if response.status_code == 400 and self._adapt(request, response.text):
            return await self.complete_within(messages, max_tokens)
        reply = self.service.read(response)
        # The rubric comes first, so a judge that lost the start of the prompt would grade without it.
        await check_whole_prompt(self.url, request, response.json(), self.service.key)
        return reply

    async def close(self) -> None:
        """Close the connections."""
        await self.client.aclose()

    def _adapt(self, request: dict[str, Any], error: str) -> bool:
        """Stop sending a field that the error refuses, as gateways to OpenAI's reasoning models do."""
        if not UNSUPPORTED.search(error):
            return False
        if "max_tokens" in request and "max_completion_tokens" in error:
            self._limit_name = "max_completion_tokens"
            return True
        if "temperature" in request and "temperature" in error:
            self._temperature = None
            return True
        return False


def _chat_url(base: str | None) -> httpx2.URL:
    if not base:
        raise InputError(f"An openai-compatible judge needs --judge-url, {EXAMPLE}.")
    try:
        url = httpx2.URL(base.strip())
    except httpx2.InvalidURL:
        url = httpx2.URL()
    if url.scheme not in ("http", "https") or not url.host:
        raise InputError(f"--judge-url is not an http or https URL. Give one {EXAMPLE}.")
    if url.userinfo:
        raise InputError(f"--judge-url is saved with a run, so it cannot hold a password. Set {VARIABLE}.")
    path = url.path.rstrip("/").removesuffix("/chat/completions") or "/v1"
    return url.copy_with(path=f"{path}/chat/completions")
