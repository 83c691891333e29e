"""The endpoint backend: models behind an OpenAI-compatible URL."""

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from tunewright import Plugin, hookimpl
from tunewright.providers.provider import CallOptions


class EndpointOptions(CallOptions):
    url: str
    """The server's address, such as http://localhost:8000/v1."""
    api_key_env: str | None = None
    """The environment variable that holds the server's key. No key is sent unless one is named."""
    concurrency: PositiveInt = 16
    """Requests in flight at once."""
    timeout: PositiveFloat = 300
    """Seconds to wait for one reply."""
    retries: NonNegativeInt = 2
    """Further tries after a lost connection or a 5xx. Rate limits are waited out."""


@hookimpl
def register_backends() -> list[Plugin]:
    summary = "Evaluate models behind an OpenAI-compatible URL, such as vLLM or llama-server."
    return [Plugin("endpoint", f"{__name__}.backend:EndpointBackend", EndpointOptions, summary)]
