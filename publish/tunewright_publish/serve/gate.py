"""What every request passes through: who may ask, the limits, and a watch for either side's leaving."""

import asyncio
from collections.abc import Awaitable

from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tunewright.base.access import Listener
from tunewright_publish.serve.errors import Refusal, event
from tunewright_publish.serve.options import ServeOptions

HEALTH = "/health"


class Gate:
    def __init__(
        self, app: ASGIApp, options: ServeOptions, listener: Listener, stopping: asyncio.Event
    ) -> None:
        self.app = app
        self.options = options
        self.listener = listener
        self.stopping = stopping
        self.open_requests = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if cause := self.listener.foreign(Request(scope).headers):
            await Refusal(403, "foreign_request", cause).response()(scope, receive, send)
            return
        if scope["path"] == HEALTH:
            await self.app(scope, receive, send)
            return
        sent: Message = {}

        async def noting_send(message: Message) -> None:
            nonlocal sent
            sent = message
            await send(message)

        if await _finishes_first(self._admit(scope, receive, noting_send), self.stopping.wait()):
            return
        refusal = Refusal(503, "server_stopping", "The server is stopping. Send the request again.")
        if not sent:
            await refusal.response()(scope, receive, send)
        elif sent.get("more_body") or "status" in sent:
            await send({"type": "http.response.body", "body": event(refusal.body()).encode()})

    async def _admit(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            if not self.listener.has_key(request.headers):
                raise Refusal(401, "invalid_api_key", "Send the server's key as `Authorization: Bearer KEY`.")
            body = await self._read(request)
            if self.open_requests >= self.options.max_requests:
                raise Refusal(429, "server_busy", "The server is full. Try again, or raise --max-requests.")
        except Refusal as refusal:
            await refusal.response()(scope, receive, send)
            return
        except ClientDisconnect:
            return
        inbox: asyncio.Queue[Message] = asyncio.Queue()
        inbox.put_nowait({"type": "http.request", "body": body})
        self.open_requests += 1
        try:
            # With the body read, the only message still to come is the disconnect. Cancelling the answer
            # closes its stream of tokens, which frees its place in the batch.
            await _finishes_first(self.app(scope, inbox.get, send), receive())
        finally:
            self.open_requests -= 1

    async def _read(self, request: Request) -> bytes:
        body, limit = bytearray(), self.options.max_body_bytes
        async for chunk in request.stream():
            body += chunk
            if len(body) > limit:
                message = f"The request is over {limit:,} bytes. Shorten it, or raise --max-body-bytes."
                raise Refusal(413, "request_too_large", message)
        return bytes(body)


async def _finishes_first(work: Awaitable[None], interruption: Awaitable[object]) -> bool:
    """Run `work` until it ends, or until the interruption comes and cancels it."""
    tasks = [asyncio.ensure_future(work), asyncio.ensure_future(interruption)]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
    if not tasks[0].cancelled():
        tasks[0].result()
    return not tasks[0].cancelled()
