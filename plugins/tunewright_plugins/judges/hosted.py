"""OpenAI, Anthropic and Groq, on their official SDKs with those retries off, and compatible servers."""

import importlib
import os
from typing import Any

from tunewright import Context, InputError, Message, Reply, Ungraded
from tunewright.base.text import as_text
from tunewright.chat.openai import normalize
from tunewright.providers.http import CompatibleProvider, HttpProvider, Json, find_key, token_counts
from tunewright.providers.provider import HttpOptions

ANTHROPIC_LIMIT = 20_000  # it needs a token limit, and its SDK takes no larger one without streaming


def compatible_provider(options: HttpOptions, context: Context) -> CompatibleProvider:
    """A model on a server such as Ollama, vLLM, llama.cpp or a gateway."""
    role, folder = options.role.name, context.settings.folder
    variable = f"{role.upper()}_API_KEY"
    key = find_key(variable, folder)[0] or find_key("JUDGE_API_KEY", folder)[0]
    return CompatibleProvider(options, f"--{role}-url", key, variable)


class OpenAIProvider(HttpProvider):
    """A model on OpenAI's chat completions. The three SDKs name their clients, errors and variables alike."""

    name = "OpenAI"
    limit_name = "max_completion_tokens"

    def __init__(self, options: HttpOptions, context: Context) -> None:
        role = options.role.name
        variable, url_variable = f"{self.name.upper()}_API_KEY", f"{self.name.upper()}_BASE_URL"
        if options.role.url:
            raise InputError(
                f"{variable} goes to {self.name} only, and not to --{role}-url. "
                f"For another server use --{role} openai-compatible:{options.model}; "
                f"for a proxy set {url_variable}."
            )
        key, beside_key = find_key(variable, context.settings.folder)
        if key is None:
            raise InputError(
                f"The {role} needs {variable}. Set it (export {variable}=...) or put it in a .env file. "
                f"--{role} local:MODEL needs no key."
            )
        super().__init__(options, self.name, key, variable)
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

    async def post(self, body: Json) -> Any:
        try:
            return (await self.create(body)).http_response
        except self.sdk.APIStatusError as error:
            return error.response
        except self.sdk.APIConnectionError as error:
            raise self.unreachable(isinstance(error, self.sdk.APITimeoutError)) from None

    async def create(self, body: Json) -> Any:
        """Make the request, and return the SDK's raw response."""
        create = self.client.chat.completions.with_raw_response.create
        stream = {"stream": True} if body.get("stream") else {}
        return await create(model=body["model"], messages=body["messages"], extra_body=body, **stream)

    async def close(self) -> None:
        """Close the connections."""
        await self.client.close()


class GroqProvider(OpenAIProvider):
    """A model on Groq, whose API follows OpenAI's."""

    name = "Groq"


class AnthropicProvider(OpenAIProvider):
    """A model on Anthropic's messages API, to which a request is translated. It takes no sampling setting."""

    name = "Anthropic"
    translates = True

    async def create(self, body: Json) -> Any:
        messages, stop = list(map(normalize, body["messages"])), body.get("stop")
        output = {"effort": body.get("reasoning_effort"), "format": self._format(body)}
        optional = {
            "system": "\n\n".join(message["content"] for message in messages if message["role"] == "system"),
            "stop_sequences": [stop] if isinstance(stop, str) else stop,
            "output_config": {name: value for name, value in output.items() if value},
            "tools": [_anthropic_tool(tool["function"]) for tool in body.get("tools", ())],
            "tool_choice": body.get("tools") and _anthropic_tool_choice(body),
        }
        return await self.client.messages.with_raw_response.create(
            model=body["model"],
            messages=[_anthropic_message(message) for message in messages if message["role"] != "system"],
            max_tokens=body.get(self.limit_name, ANTHROPIC_LIMIT),
            **{name: value for name, value in optional.items() if value},
        )

    async def read(self, request: Json, response: Json) -> Reply:
        endings = {"refusal": "refusal", "max_tokens": "length", "model_context_window_exceeded": "length"}
        finish: Any = endings.get(response.get("stop_reason") or "", "stop")
        blocks = response["content"]
        text = "".join(block["text"] for block in blocks if block["type"] == "text")
        calls = [(block["name"], as_text(block["input"])) for block in blocks if block["type"] == "tool_use"]
        return Reply(text, finish, *token_counts(response, "input_tokens", "output_tokens"), calls)

    def _format(self, body: Json) -> Json | None:
        """The SDK moves the keywords that Anthropic refuses, such as bounds, into descriptions."""
        form = body.get("response_format", {}).get("json_schema")
        try:
            return form and {"type": "json_schema", "schema": self.sdk.transform_schema(form["schema"])}
        except ValueError as error:
            raise Ungraded(f"Anthropic does not take this schema ({error})") from None


def _anthropic_message(message: Message) -> Json:
    text = message["content"]
    if message["role"] == "tool":
        result = {"type": "tool_result", "tool_use_id": message.get("tool_call_id"), "content": text}
        return {"role": "user", "content": [result]}
    blocks = [{"type": "text", "text": text}] if text else []
    for call in message.get("tool_calls", ()):
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        blocks.append({"type": "tool_use", "id": call["id"], "name": name, "input": arguments})
    return {"role": message["role"], "content": blocks if "tool_calls" in message else text}


def _anthropic_tool(function: Json) -> Json:
    kept = {key: function[key] for key in ("name", "description", "strict") if function.get(key)}
    return kept | {"input_schema": function.get("parameters") or {"type": "object"}}


def _anthropic_tool_choice(body: Json) -> Json:
    choice = body.get("tool_choice", "auto")
    alone = {"disable_parallel_tool_use": True} if body.get("parallel_tool_calls") is False else {}
    if isinstance(choice, dict):
        return {"type": "tool", "name": choice["function"]["name"], **alone}
    return (
        {"type": "none"} if choice == "none" else {"type": "any" if choice == "required" else "auto", **alone}
    )
