"""What every request passes through: the key, the limits, and a watch for the client's leaving."""

import asyncio
import secrets

from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tunewright_publish.serve.errors import Refusal
from tunewright_publish.serve.options import ServeOptions

HEALTH = "/health"


class Gate:
    def __init__(self, app: ASGIApp, options: ServeOptions) -> None:
        self.app = app
        self.options = options
        self.open_requests = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] == HEALTH:
            await self.app(scope, receive, send)
            return
        request = Request(scope, receive)
        try:
            self._check_key(request)
            body = await self._read(request)
            if self.open_requests >= self.options.max_requests:
                raise Refusal(429, "server_busy", "The server is full. Try again, or raise --max-requests.")
        except Refusal as refusal:
            await refusal.response()(scope, receive, send)
            return
        except ClientDisconnect:
            return
        self.open_requests += 1
        try:
            await self._answer_while_connected(scope, body, receive, send)
        finally:
            self.open_requests -= 1

    def _check_key(self, request: Request) -> None:
        if (key := self.options.api_key) is not None:
            scheme, _, given = request.headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not secrets.compare_digest(
                given.encode("latin-1"), key.encode()
            ):
                raise Refusal(401, "invalid_api_key", "Send the server's key as `Authorization: Bearer KEY`.")

    async def _read(self, request: Request) -> bytes:
        body, limit = bytearray(), self.options.max_body_bytes
        async for chunk in request.stream():
            body += chunk
            if len(body) > limit:
                message = f"The request is over {limit:,} bytes. Shorten it, or raise --max-body-bytes."
                raise Refusal(413, "request_too_large", message)
        return bytes(body)

    async def _answer_while_connected(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        """Answer a request, and cancel that if the client disconnects.

        Cancelling the answer closes its stream of tokens, which frees its place in the batch.
        """
        inbox: asyncio.Queue[Message] = asyncio.Queue()
        inbox.put_nowait({"type": "http.request", "body": body})
        answer = asyncio.ensure_future(self.app(scope, inbox.get, send))
        # With the body read, the only message still to come is the disconnect.
        gone = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([answer, gone], return_when=asyncio.FIRST_COMPLETED)
        finally:
            answer.cancel()
            gone.cancel()
            await asyncio.wait([answer, gone])
        if not answer.cancelled():
            answer.result()
