"""The body of a chat completion request. A setting that would change the reply is obeyed or refused."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveInt

from tunewright_publish.serve.errors import Refusal

# Each setting that is not implemented, with the values that ask for nothing.
PENALTIES: dict[str, list[Any]] = {
    "frequency_penalty": [0],
    "presence_penalty": [0],
    "repetition_penalty": [1],
    "repeat_penalty": [1],
    "top_k": [0, -1],
    "min_p": [0],
}
FEATURES: dict[str, list[Any]] = {
    "logit_bias": [{}],
    "functions": [[]],
    "modalities": [["text"]],
    "chat_template_kwargs": [{}],
}
Stop = Annotated[str, Field(min_length=1, max_length=256)]


class Open(BaseModel):
    model_config = ConfigDict(extra="allow", allow_inf_nan=False)


class Part(Open):
    type: Literal["text"]
    text: str


class Call(Open):
    function: dict[str, Any]


class Said(Open):
    role: str
    content: list[Part] | str | None = None
    tool_calls: list[Call] | None = None


class Function(Open):
    name: str
    parameters: dict[str, Any] | None = None


class Tool(Open):
    type: Literal["function"]
    function: Function


class Schema(Open):
    schema_: dict[str, Any] = Field(alias="schema")


class ResponseFormat(Open):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: Schema | None = None


class StreamOptions(Open):
    include_usage: bool | None = None


class Head(Open):
    """What the server must understand even of a request that it only forwards."""

    model: str
    stream: bool | None = None
    stream_options: StreamOptions | None = None


class ChatBody(Head):
    messages: list[Said] = Field(min_length=1)
    tools: list[Tool] | None = None
    tool_choice: Tool | Literal["auto", "none", "required"] | None = None
    response_format: ResponseFormat | None = None
    parallel_tool_calls: bool | None = None
    max_completion_tokens: PositiveInt | None = None
    max_tokens: PositiveInt | None = None
    temperature: float | None = Field(default=None, ge=0, le=2)
    top_p: float | None = Field(default=None, ge=0, le=1)
    seed: int | None = None
    n: int | None = Field(default=None, ge=1, le=16)
    stop: Annotated[list[Stop], Field(max_length=16)] | Stop | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = Field(default=None, ge=0, le=20)

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []

    @property
    def limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    def check_supported(self, greedy: bool) -> None:
        for key, neutral in (FEATURES if greedy else FEATURES | PENALTIES).items():
            if getattr(self, key, None) not in (None, *neutral):
                other = ", or start the server with --greedy to ignore it" if key in PENALTIES else ""
                message = f"This value of '{key}' is not supported. Leave it out{other}."
                raise Refusal(400, "unsupported_value", message, key)
        if self.top_logprobs and not self.logprobs:
            raise Refusal(400, "invalid_value", "top_logprobs needs logprobs to be true.", "top_logprobs")
