"""Errors in the shape that OpenAI clients read."""

import json
import logging
from typing import Any

from fastapi.responses import JSONResponse
from pydantic import ValidationError
from starlette.exceptions import HTTPException

from tunewright import InputError
from tunewright.chat.model import ContextFull

log = logging.getLogger(__name__)


class Refusal(Exception):
    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.param = param
        self.headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(status, {})

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> JSONResponse:
        return JSONResponse(self.body(), self.status, self.headers)


def as_refusal(error: Exception) -> Refusal:
    match error:
        case Refusal():
            return error
        case ValidationError():
            problem = error.errors()[0]
            param = ".".join(map(str, problem["loc"])) or None
            return Refusal(400, "invalid_value", f"{param or 'The body'}: {problem['msg']}.", param)
        case ContextFull():
            return Refusal(400, "context_length_exceeded", f"Over the context length: {error}.", "messages")
        case InputError():
            return Refusal(400, "invalid_value", str(error))
        case HTTPException():
            routes = "This server has /v1/models, /v1/chat/completions, /v1/responses and /v1/decisions."
            return Refusal(error.status_code, "unknown_url", f"{error.detail}. {routes}")
    log.warning(f"A request failed: {type(error).__name__}: {error}")
    return Refusal(500, "internal_error", "The model failed to reply. The server's log has the cause.")


def event(value: dict[str, Any]) -> str:
    """A server-sent event. Those of the Responses API are also named, after their type."""
    name = f"event: {value['type']}\n" if "type" in value else ""
    return f"{name}data: {json.dumps(value)}\n\n"
