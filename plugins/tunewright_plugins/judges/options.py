"""The options of the judges that are reached over HTTP."""

from typing import Any

from pydantic import NonNegativeFloat, PositiveInt, field_validator, model_serializer

from tunewright import JudgeOptions


class HttpOptions(JudgeOptions):
    """The options of the OpenAI, Anthropic and Groq judges."""

    reasoning_effort: str | None = None
    """How long a reasoning model thinks, such as low, medium or high. By default the provider decides."""

    @model_serializer(mode="wrap")
    def _without_unset_effort(self, dump: Any) -> dict[str, Any]:
        """The options are part of each cache key, and the keys from before this option must still match."""
        return {name: value for name, value in dump(self).items() if value or name != "reasoning_effort"}

    def effort(self) -> dict[str, str]:
        """The effort as a field of a chat request, if one was chosen."""
        return {"reasoning_effort": self.reasoning_effort} if self.reasoning_effort else {}


class CompatibleOptions(HttpOptions):
    """The options of the openai-compatible judge."""

    max_tokens: PositiveInt | None = 2048  # type: ignore[assignment]
    """The longest reply. Unless you set it, it grows after a reply is cut off. `none` sends no limit."""
    temperature: NonNegativeFloat | None = 0.0  # type: ignore[assignment]
    """The judge's sampling temperature. `none` sends none."""

    @field_validator("max_tokens", "temperature", mode="before")
    @classmethod
    def _read_none(cls, value: Any) -> Any:
        return None if str(value).strip().lower() in ("none", "null", "") else value
