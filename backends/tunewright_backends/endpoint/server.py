"""One OpenAI-compatible server: what it serves, and bounded requests to it."""

import asyncio
import json
import logging
import os
import re
from contextlib import suppress
from functools import cached_property
from typing import Any
from urllib.parse import urlsplit

import openai

from tunewright import InputError, RunError, Ungraded
from tunewright.chat.model import ContextFull
from tunewright.chat.ollama import check_whole_prompt
from tunewright_backends.endpoint.options import EndpointOptions

log = logging.getLogger(__name__)

CONTEXT_FULL = re.compile(r"context[ _](length|size|window)|maximum model length", re.IGNORECASE)

# The sampling settings that a server takes from the model's files or its own defaults, set to do nothing.
# The keys are what each server lists as `owned_by`. Others may refuse a setting that OpenAI's API lacks.
NEUTRAL_SAMPLING = {
    "vllm": {"repetition_penalty": 1.0, "top_k": -1, "min_p": 0.0},
    "llamacpp": {"repeat_penalty": 1.0, "top_k": 0, "min_p": 0.0},
}


class Server:
    """The client of one server. It sends no key but the one that the user named."""

    def __init__(self, options: EndpointOptions) -> None:
        self.url = _api_root(options.url)
        self.api_key = os.environ.get(options.api_key_env, "").strip() if options.api_key_env else None
        if self.api_key == "":
            # The name is not repeated, in case the key itself was given in its place.
            raise InputError("The variable that backend.api_key_env names is not set. Export the key in it.")
        # Left to its defaults, the client would send the user's OpenAI credentials to this server.
        self._settings: dict[str, Any] = {
            "base_url": self.url,
            "api_key": self.api_key or "none",
            "default_headers": {"OpenAI-Organization": openai.omit, "OpenAI-Project": openai.omit},
            "timeout": options.timeout,
            "max_retries": options.retries,
        }
        self._client = openai.AsyncOpenAI(**self._settings)
        self._slots = asyncio.Semaphore(options.concurrency)
        self._has_cut = False

    @cached_property
    def models(self) -> dict[str, str | None]:
        """Each served name and, for an adapter, the name of its base where the server tells."""
        return {name: entry.get("parent") for name, entry in self._listed.items()}

    @cached_property
    def _listed(self) -> dict[str, dict[str, Any]]:
        remedy = "Check that it is running, and that backend.url is its OpenAI-compatible address."
        try:
            with openai.OpenAI(**self._settings) as client:
                listed = {model.id: dict(model) for model in client.models.list().data}
        except (openai.AuthenticationError, openai.PermissionDeniedError) as error:
            raise InputError(
                f"{self._explain(error)}. Name the variable that holds its key: -o backend.api_key_env=NAME."
            ) from None
        except openai.APIError as error:
            raise RunError(f"{self._explain(error)}. {remedy}") from None
        except (AttributeError, TypeError, ValueError):
            listed = {}
        if not listed:
            raise RunError(f"The server at {self.url} lists no models. {remedy}")
        return listed

    async def complete(self, **request: Any) -> bytes:
        """The body of a chat completion."""
        neutral = NEUTRAL_SAMPLING.get(str(self._listed[request["model"]].get("owned_by")))
        try:
            async with self._slots:
                response = await self._client.chat.completions.with_raw_response.create(
                    **request, extra_body=neutral
                )
                await self._check_whole_prompt(request, response.content)
        except openai.APIError as error:
            if "--enable-auto-tool-choice" in error.message:
                raise InputError(
                    f"This task uses tools, and the server at {self.url} was started without them. Start "
                    "vLLM with --enable-auto-tool-choice --tool-call-parser PARSER (hermes for Qwen2.5)."
                ) from None
            too_long = isinstance(error, openai.BadRequestError) and CONTEXT_FULL.search(error.message)
            raise (ContextFull if too_long else Ungraded)(self._explain(error)) from None
        return bytes(response.content)

    async def close(self) -> None:
        await self._client.close()

    async def _check_whole_prompt(self, request: dict[str, Any], body: bytes) -> None:
        try:
            with suppress(ValueError):  # the caller reports a body that is not JSON
                await check_whole_prompt(
                    f"{self.url}/chat/completions", request, json.loads(body), self.api_key
                )
        except ContextFull as error:
            # Midway through an episode this only ends it as truncated, and the remedy would never be shown.
            if not self._has_cut:
                log.warning(f"{error}.")
            self._has_cut = True
            raise

    def _explain(self, error: openai.APIError) -> str:
        if not isinstance(error, openai.APIStatusError):
            return f"The server at {self.url} did not answer ({error.message.rstrip('.').lower()})"
        said = str(error.body.get("message", error.body) if isinstance(error.body, dict) else error.body)
        said = said.replace(self.api_key, "***") if self.api_key else said
        return f"The server at {self.url} answered HTTP {error.status_code} ({said[:300]})"


def _api_root(url: str) -> str:
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise InputError("backend.url is not a URL. Write it as http://localhost:8000/v1.")
    if parts.username or parts.password or parts.query:
        raise InputError("backend.url is saved with results, so it may hold no key. Use backend.api_key_env.")
    return parts._replace(path=parts.path.rstrip("/") or "/v1").geturl()
