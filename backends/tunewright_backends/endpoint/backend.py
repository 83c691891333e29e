"""Models that another program serves, found by name and spoken to in messages."""

import logging
from functools import cached_property
from typing import Any

import httpx2

from tunewright import Backend, Context, InputError, Message, RunError, Ungraded
from tunewright.base.episodes import Finish
from tunewright.base.errors import suggest
from tunewright.chat.model import ChatRequest, Completion, ContextFull
from tunewright.providers.client import ProviderClient
from tunewright.providers.http import CompatibleProvider, named_key
from tunewright.providers.provider import HttpOptions, Role
from tunewright_backends.endpoint import EndpointOptions

log = logging.getLogger(__name__)

# The sampling settings that a server takes from the model's files or its own defaults, set to do nothing.
# The keys are what each server lists as `owned_by`. Others may refuse a setting that OpenAI's API lacks.
NEUTRAL_SAMPLING = {
    "vllm": {"repetition_penalty": 1.0, "top_k": -1, "min_p": 0.0},
    "llamacpp": {"repeat_penalty": 1.0, "top_k": 0, "min_p": 0.0},
}


class EndpointBackend(Backend):
    """Evaluates models that another program serves. It cannot train, and sends no key but the named one."""

    local = False

    def __init__(self, options: EndpointOptions, context: Context) -> None:
        self.options, self.context = options, context
        if "?" in options.url:
            raise InputError("backend.url is saved, so it may hold no key. Use backend.api_key_env.")
        self.key = named_key(options.api_key_env, "backend.api_key_env")
        self.server = self.connect("")

    def connect(self, model: str) -> CompatibleProvider:
        """A connection to the server, whose requests go to `model` unless they name another."""
        limits = self.options.model_dump(exclude={"url", "api_key_env"})
        options = HttpOptions(model=model, role=Role("backend", self.options.url), **limits)
        return self.context.owned(CompatibleProvider(options, "backend.url", self.key, "backend.api_key_env"))

    @cached_property
    def models(self) -> dict[str, dict[str, Any]]:
        """What the server lists under each name. An adapter's base is its `parent`, if the server tells."""
        server = self.server
        remedy = "Check that it is running, and that backend.url is its OpenAI-compatible address."
        try:
            response = httpx2.get(
                f"{server.url}/models", headers=server.client.headers, timeout=self.options.timeout
            )
            if response.status_code in (401, 403):
                raise server.error(response)
            listed = {model["id"]: model for model in response.json()["data"]}
        except httpx2.HTTPError:
            raise RunError(f"The server at {server.url} did not answer. {remedy}") from None
        except (ValueError, LookupError, TypeError):
            listed = {}
        if not listed:
            raise RunError(f"The server at {server.url} lists no models. {remedy}")
        return listed

    def default_model(self) -> str:
        """The first served model that is not an adapter."""
        return min(self.models, key=lambda name: self.models[name].get("parent") is not None)

    def load(self, model: str) -> "EndpointModel":
        return EndpointModel(self.find(model), self)

    def describe(self) -> dict[str, Any]:
        return {"url": self.server.url}

    def find(self, name: str) -> str:
        """Look a model up in the server's list. Some servers answer to any name, with the base model."""
        # Ollama lists `gate` as `gate:latest`.
        spellings = {served.removesuffix(":latest"): served for served in self.models}
        for spelling, served in (spellings | {served: served for served in self.models}).items():
            # A name that is also a folder arrives as a path.
            if name in (spelling, self.context.settings.locate(spelling)):
                return served
        raise InputError(
            f"The server at {self.server.url} does not serve '{name}'. {suggest(name, self.models)}"
        )


class EndpointModel:
    """A served model. `url`, `api_key` and `served_name` are for tasks that have another program call it."""

    def __init__(self, name: str, backend: EndpointBackend) -> None:
        provider = backend.connect(name)
        self.name, self.url, self.api_key = name, provider.url, provider.key
        self._backend = backend
        self._client = ProviderClient(name, provider, provider.options)
        self._adapters: dict[str, str] = {}
        self._was_full = False

    def add_adapter(self, name: str, source: str) -> None:
        served = self._backend.find(source)
        base = self._backend.models[served].get("parent")
        if base != self.name and base in self._backend.models:
            raise InputError(
                f"The server's '{served}' adapts '{base}', not '{self.name}'. Use --model {base}."
            )
        self._adapters[name] = served

    def served_name(self, adapter: str | None) -> str:
        return self.name if adapter is None else self._adapters[adapter]

    async def complete(self, request: ChatRequest) -> Completion:
        model = self.served_name(request.adapter)
        body = {
            "model": model,
            "messages": list(request.messages),
            "tools": list(request.tools) or None,
            "max_tokens": request.sampling.max_tokens,
            "temperature": request.sampling.temperature,
            "top_p": request.sampling.top_p,
            "seed": request.seed % 2**31,  # some servers keep it in 32 bits
            **NEUTRAL_SAMPLING.get(str(self._backend.models[model].get("owned_by")), {}),
        }
        try:
            reply = await self._client.send(body)
        except ContextFull as error:
            # Midway through an episode this only ends it as truncated, and the remedy would never be shown.
            if not self._was_full:
                log.warning(f"A prompt did not fit: {error}.")
            self._was_full = True
            raise
        if reply.finish == "refusal" and not reply.text:
            raise Ungraded(f"the server at {self.url} filtered its reply")
        # Servers drop the stop text that they find, so it is looked for here.
        ends = [reply.text.index(stop) + len(stop) for stop in request.stop if stop in reply.text]
        # A server's random ids would make equal episodes differ.
        message: Message = reply.message(f"call{len(request.messages):03}")
        message["content"] = reply.text[: min(ends, default=None)]
        finish: Finish = "length" if reply.finish == "length" and not ends else "stop"
        return Completion(message, finish, tokens=reply.output_tokens)
