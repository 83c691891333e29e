import re
from pathlib import Path
from typing import Self

from pydantic import Field, PositiveInt, model_validator

from tunewright import Options


class ServeOptions(Options):
    host: str = Field(default="127.0.0.1", min_length=1)
    port: int = Field(default=8000, ge=0, le=65535)
    """0 picks a free one."""
    api_key: str | None = Field(default=None, min_length=1)
    """Require this bearer token."""
    no_api_key: bool = False
    """Let other machines in without a key."""
    greedy: bool = False
    """Ignore the temperature and penalties that clients ask for."""
    max_body_bytes: PositiveInt = 1 << 20
    """Larger requests are refused."""
    max_requests: PositiveInt = 256
    """Requests beyond this many at once get a 429."""
    fallback: str | None = None
    """The larger model, as PROVIDER:MODEL, that answers where an adapter is under its threshold."""
    fallback_url: str | None = None
    """The address of an `openai-compatible` fallback."""
    record: Path | None = None
    """A JSONL file to which the fallback's answers are appended."""
    audit: float = Field(default=0.0, ge=0, le=1)
    """The share of accepted requests that the fallback answers too."""
    allow_origins: list[str] = []
    """The origins of web pages that may call the server."""
    allow_swap: bool = False
    """Let clients load an adapter, with PUT /v1/models/NAME."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not self.fallback and (self.fallback_url or self.record or self.audit):
            raise ValueError("--fallback-url, --record and --audit need --fallback PROVIDER:MODEL")
        for origin in self.allow_origins:
            if not re.fullmatch(r"\*|[\w+.-]+://[^/\s]+/?", origin):
                raise ValueError(
                    f"'{origin}' is not an origin. Write it as https://example.com, with no path"
                )
        self.allow_origins = [origin.rstrip("/") for origin in self.allow_origins]
        return self
