"""OpenAI, Anthropic and Groq, on their official SDKs, with the SDKs' own retries off."""

import importlib
import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from tunewright import Context, InputError, Message, Reply
from tunewright_plugins.judges.keys import find_key
from tunewright_plugins.judges.options import HttpOptions
from tunewright_plugins.judges.wire import Service, chat_reply, messages_reply


class HostedJudge(ABC):
    """A judge on a provider's SDK. The three SDKs name their clients, errors and variables alike."""

    name: str
    parse = staticmethod(chat_reply)

    def __init__(self, options: HttpOptions, context: Context) -> None:
        variable, url_variable = f"{self.name.upper()}_API_KEY", f"{self.name.upper()}_BASE_URL"
        if context.settings.judge_url:
            raise InputError(
                f"{variable} goes to {self.name} only, and not to --judge-url. "
                f"For another server use --judge openai-compatible:{options.model}; "
                f"for a proxy set {url_variable}."
            )
        key, beside_key = find_key(variable, context.settings)
        if key is None:
            raise InputError(
                f"The judge needs {variable}. Set it (export {variable}=...) or put it in a .env file. "
                "--judge local:MODEL needs no key."
            )
        self.options = options
        self.service = Service(self.name, variable, key, self.parse)
        self.sdk: Any = importlib.import_module(self.name.lower())
        self.client = getattr(self.sdk, f"Async{self.name}")(
            api_key=key,
            base_url=os.environ.get(url_variable) or beside_key.get(url_variable) or None,
            max_retries=0,
            timeout=options.timeout,
            # A redirect could carry the key to another host.
            http_client=self.sdk.DefaultAsyncHttpxClient(follow_redirects=False),
        )
        self.identity = str(self.client.base_url)

    @abstractmethod
    async def send(self, messages: Sequence[Message], max_tokens: int) -> Any:
        """Make the request, and return the SDK's raw response."""

    async def complete(self, messages: Sequence[Message]) -> Reply:
        """Make one call."""
        return await self.complete_within(messages, self.options.max_tokens)

    async def complete_within(self, messages: Sequence[Message], max_tokens: int) -> Reply:
        """Make one call, with this token limit."""
        try:
            response = (await self.send(messages, max_tokens)).http_response
        except self.sdk.APIStatusError as error:
            response = error.response
        except self.sdk.APIConnectionError as error:
            raise self.service.unreachable(isinstance(error, self.sdk.APITimeoutError)) from None
        return self.service.read(response)

    async def close(self) -> None:
        """Close the connections."""
        await self.client.close()


class OpenAIJudge(HostedJudge):
    """A judge on OpenAI's chat completions."""

    name = "OpenAI"
    takes_temperature = True

    async def send(self, messages: Sequence[Message], max_tokens: int) -> Any:
        """Make the request, and make it again without a temperature if the model refuses one."""
        options = self.options
        sampling = {"temperature": options.temperature} if self.takes_temperature else {}
        try:
            return await self.client.chat.completions.with_raw_response.create(
                model=options.model,
                messages=messages,
                max_completion_tokens=max_tokens,
                **sampling,
                **options.effort(),
            )
        except self.sdk.BadRequestError as error:
            # Reasoning models refuse a temperature, and only their answer tells which ones they are.
            if not sampling or getattr(error, "param", None) != "temperature":
                raise
        self.takes_temperature = False
        return await self.send(messages, max_tokens)


class GroqJudge(OpenAIJudge):
    """A judge on Groq, whose API follows OpenAI's."""

    name = "Groq"


class AnthropicJudge(HostedJudge):
    """A judge on Anthropic's messages API, which takes no temperature."""

    name = "Anthropic"
    parse = staticmethod(messages_reply)

    async def send(self, messages: Sequence[Message], max_tokens: int) -> Any:
        """Make the request, with the system prompt apart from the messages."""
        effort = self.options.reasoning_effort
        system = "\n\n".join(message["content"] for message in messages if message["role"] == "system")
        return await self.client.messages.with_raw_response.create(
            model=self.options.model,
            messages=[message for message in messages if message["role"] != "system"],
            max_tokens=max_tokens,
            **({"output_config": {"effort": effort}} if effort else {}),
            **({"system": system} if system else {}),
        )
