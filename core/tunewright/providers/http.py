"""Models behind HTTP: their keys, OpenAI's chat API, and what each error of a server means."""

import math
import os
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from email.utils import parsedate_to_datetime
from io import StringIO
from pathlib import Path
from typing import Any

import httpx2
from dotenv import dotenv_values

from tunewright.base.episodes import Message
from tunewright.base.errors import InputError, RunError, TunewrightError, Ungraded
from tunewright.base.secrets import secret_parts, without_secrets
from tunewright.base.text import as_text
from tunewright.chat.model import ContextFull
from tunewright.data.text import read_text
from tunewright.providers.ollama import check_whole_prompt
from tunewright.providers.provider import HttpOptions, JudgeUnavailable, Reply

Json = dict[str, Any]

LONGEST_DETAIL = 300
SHORTEST_SECRET = 4
EXAMPLE = "such as http://localhost:11434/v1"
LIMIT_NAMES = ("max_tokens", "max_completion_tokens")
# Providers send these with a status that says little: 400 at Anthropic and Groq, 429 at OpenAI.
NO_CREDIT = re.compile(
    r"insufficient_quota|billing_hard_limit|credit balance is too low|specified \w* ?API usage limits"
    r"|blocked_api_access"
)
NO_MODEL = re.compile(r"model_(decommissioned|not_found|terms_required)|has been decommissioned")
NO_EFFORT = re.compile(r"reasoning.effort|config.effort|effort param")
CONTEXT_FULL = re.compile(r"context[ _](length|size|window)|maximum model length", re.IGNORECASE)
UNSUPPORTED = re.compile(r"unsupported|not support", re.IGNORECASE)


class HttpProvider(ABC):
    """A model on a server. None of the errors that it raises holds the key."""

    limit_name = "max_tokens"
    translates = False  # whether the server has another API than OpenAI's

    def __init__(self, options: HttpOptions, server: str, key: str | None, variable: str) -> None:
        """Errors call it `server`, and name `variable` as the place of its key."""
        self.options, self.server, self.key, self.variable = options, server, key, variable
        self._takes_temperature = True

    @abstractmethod
    async def post(self, body: Json) -> Any:
        """Send a body of OpenAI's chat API, and return the HTTP response. A stream is left unread."""

    async def complete(self, messages: Sequence[Message]) -> Reply:
        """Make one call."""
        return await self.send({"messages": list(messages)})

    async def complete_within(self, messages: Sequence[Message], max_tokens: int) -> Reply:
        """Make one call, with this token limit."""
        return await self.send({"messages": list(messages), "max_tokens": max_tokens})

    async def send(self, request: Mapping[str, Any]) -> Reply:
        """Make one call. The options fill in what the request leaves out."""
        body = self.options.model_dump(include={"model", "temperature", "reasoning_effort"}) | dict(request)
        limits = [body.pop(name, None) for name in LIMIT_NAMES]
        body[self.limit_name] = next(filter(None, limits), self.options.max_tokens)
        if not self._takes_temperature:
            del body["temperature"]
        body = {name: value for name, value in body.items() if value is not None}
        response = await self.post(body)
        if response.status_code == 400 and self._adapt(body, response.text):
            return await self.send(request)
        if response.status_code != 200:
            raise self.error(response)
        try:
            return await self.read(body, response.json())
        except (ValueError, LookupError, TypeError, AttributeError):
            raise JudgeUnavailable(f"{self.server} sent something that is not a model's reply") from None

    async def read(self, request: Json, response: Json) -> Reply:
        """Read OpenAI's chat completion."""
        return read_completion(response, self.server)

    def unreachable(self, timed_out: bool) -> JudgeUnavailable:
        """The error for a call that got no response."""
        return JudgeUnavailable(f"{self.server} {'timed out' if timed_out else 'did not answer'}")

    def error(self, response: Any) -> TunewrightError:
        """The error that says what to do about a failed response."""
        status, text, role = response.status_code, response.text, self.options.role.name
        said = f"{self.server} answered HTTP {status}{self._detail(response)}"
        if status in (401, 403):
            return InputError(f"{said}. {self.variable} must give a key that may use this model.")
        if status in (404, 405) or 300 <= status < 400:
            return InputError(f"{said}. Check the model's name and the server's URL.")
        if status == 402 or NO_CREDIT.search(text):
            return RunError(f"{said}. Add credit to the account, or raise its spending limit.")
        if NO_MODEL.search(text):
            return InputError(f"{said}. Pick another model.")
        if status in (400, 422) and NO_EFFORT.search(text):
            return InputError(f"{said}. Change {role}.reasoning_effort, or leave it out.")
        if "--enable-auto-tool-choice" in text:
            return InputError(
                f"This needs tools, and {self.server} was started without them. Start vLLM with "
                "--enable-auto-tool-choice --tool-call-parser PARSER (hermes for Qwen2.5)."
            )
        # One request that exceeds a whole minute's tokens is refused however long it waits.
        if status in (413, 429) and "Request too large" in text:
            return Ungraded(f"{said}. Shorten the text or lower {role}.max_tokens")
        if status in (408, 409, 429) or status >= 500:
            return JudgeUnavailable(said, _retry_after(response.headers), rate_limited=status == 429)
        return ContextFull(said) if CONTEXT_FULL.search(text) else Ungraded(said)

    def _adapt(self, body: Json, error: str) -> bool:
        """Stop sending a field that the error refuses. Only a reasoning model's answer shows that it does."""
        if not UNSUPPORTED.search(error):
            return False
        if "max_tokens" in body and "max_completion_tokens" in error:
            self.limit_name = "max_completion_tokens"
            return True
        if "temperature" in body and "temperature" in error:
            self._takes_temperature = False
            return True
        return False

    def _detail(self, response: Any) -> str:
        try:
            error = response.json()
            error = error.get("error", error)
            words = str(error["message"] if isinstance(error, dict) else error).split()
        except (ValueError, LookupError, AttributeError):
            return ""
        hidden = [part for part in secret_parts(self.options.role.url or "") if len(part) >= SHORTEST_SECRET]
        words = ["[address]" if any(part in word for part in hidden) else word for word in words]
        if key := self.key:  # servers quote a wrong key whole, or its two ends
            words = ["[key]" if key[:6] in word or key[-4:] in word else word for word in words]
        text = " ".join(words)[:LONGEST_DETAIL].rstrip(". ")
        return text and f": {text}"


class CompatibleProvider(HttpProvider):
    """A server with OpenAI's chat API. It uses no SDK, so no OPENAI_ variable can reach that server."""

    def __init__(self, options: HttpOptions, flag: str, key: str | None, variable: str) -> None:
        """`flag` is how the user gave the address in `options.role`."""
        try:
            url = httpx2.URL((options.role.url or "").strip())
        except httpx2.InvalidURL:
            url = httpx2.URL()
        if url.scheme not in ("http", "https") or not url.host:
            raise InputError(f"The {options.role.name} needs {flag}: an http or https URL, {EXAMPLE}.")
        if url.userinfo:
            raise InputError(f"{flag} is saved with a run, so it cannot hold a password. Set {variable}.")
        path = url.path.rstrip("/").removesuffix("/chat/completions") or "/v1"
        self.url = str(url.copy_with(path=path, query=None))
        self.identity = str(url.copy_with(path=f"{path}/chat/completions"))
        super().__init__(options, f"the server at {without_secrets(self.url)}", key, variable)
        self.client = httpx2.AsyncClient(
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=options.timeout,
            limits=httpx2.Limits(max_connections=None),
        )

    async def post(self, body: Json) -> Any:
        try:
            request = self.client.build_request("POST", self.identity, json=body)
            return await self.client.send(request, stream=bool(body.get("stream")))
        except httpx2.HTTPError as error:
            raise self.unreachable(isinstance(error, httpx2.TimeoutException)) from None

    async def read(self, request: Json, response: Json) -> Reply:
        reply = await super().read(request, response)
        await check_whole_prompt(self.client, self.identity, request, response)
        return reply

    async def close(self) -> None:
        """Close the connections."""
        await self.client.aclose()


def read_completion(response: Json, server: str) -> Reply:
    """The first choice of OpenAI's chat completion."""
    choice = response["choices"][0]
    message, reason = choice["message"], choice.get("finish_reason")
    if reason in ("abort", "error"):
        raise Ungraded(f"{server} broke its reply off ({reason})")
    counts = token_counts(response, "prompt_tokens", "completion_tokens")
    if message.get("refusal") or reason == "content_filter":
        return Reply(message.get("refusal") or "", "refusal", *counts)
    content = message.get("content") or ""
    text = content if isinstance(content, str) else "".join(part.get("text", "") for part in content)
    functions = [call["function"] for call in message.get("tool_calls") or ()]
    calls = [(function["name"], as_text(function.get("arguments", {}))) for function in functions]
    return Reply(text, "length" if reason == "length" else "stop", *counts, calls)


def token_counts(response: Json, read: str, written: str) -> tuple[int | None, int | None]:
    """The two counts in a response's `usage`, or None where the server gives none."""
    first, second = ((response.get("usage") or {}).get(name) for name in (read, written))
    return first if isinstance(first, int) else None, second if isinstance(second, int) else None


def find_key(variable: str, folder: Path | None) -> tuple[str | None, dict[str, str | None]]:
    """A key from the environment or a `.env` file, and the other variables of that file.

    A file can thus name a server for its own key, and never for a key from somewhere else.
    """
    key = os.environ.get(variable, "").strip()
    values: dict[str, str | None] = {}
    for file in (Path(".env"), (folder or Path()) / ".env"):
        if not key and file.is_file():
            values = dotenv_values(stream=StringIO(read_text(file)), interpolate=False)
            key = (values.get(variable) or "").strip()
    if not (key.isascii() and key.isprintable()) or " " in key:  # an HTTP library would quote it in its error
        raise InputError(f"{variable} holds a space or a character that no key has. Copy the key again.")
    return key or None, values


def named_key(variable: str | None, option: str) -> str | None:
    """The key in the environment variable that the user named in `option`, if they named one."""
    key = os.environ.get(variable, "").strip() if variable else None
    if key == "":
        # The name is not repeated, in case the key itself was given in its place.
        raise InputError(f"The variable that {option} names is not set. Export the key in it.")
    return key


def _retry_after(headers: Mapping[str, str]) -> float | None:
    """The seconds that the server asks for. Retry-After is a number or a date; OpenAI also gives ms."""
    if re.fullmatch(r"\d+(\.\d+)?", exact := headers.get("retry-after-ms", "")):
        return float(exact) / 1000
    value = headers.get("retry-after", "")
    try:
        seconds = float(value)
    except ValueError:
        try:
            seconds = parsedate_to_datetime(value).timestamp() - time.time()
        except ValueError:
            return None
    return max(seconds, 0.0) if math.isfinite(seconds) else None
