"""Episodes over an OpenEnv server's WebSocket: one connection each.

The openenv client reconnects unasked, and the rest of an episode would then be played in a fresh
environment. These connections never do. They run in threads, where they answer the server's pings
even while a local model keeps the event loop busy.
"""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager, closing, suppress
from typing import Any, TypeVar
from urllib.parse import urlsplit

from pydantic import BaseModel, FiniteFloat, ValidationError
from websockets.exceptions import ConnectionClosed, WebSocketException
from websockets.sync.client import connect

from tunewright import Ungraded

T = TypeVar("T")

LARGEST_FRAME = 100 << 20
SECONDS_BETWEEN_TRIES = 0.1
LOOPBACK = ("localhost", "127.0.0.1", "::1")


class Step(BaseModel):
    observation: dict[str, Any]
    reward: FiniteFloat | None = None
    done: bool = False
    metadata: dict[str, Any] | None = None


class Full(Ungraded):
    """The server has no free session."""


class Invalid(Ungraded):
    """The server refused the form of a message. The session goes on."""


class Session:
    def __init__(self, url: str, timeout: float, headers: Mapping[str, str]) -> None:
        self.url = url
        self.timeout = timeout
        self._held = ExitStack()
        try:
            connecting = connect(
                f"ws{url.removeprefix('http')}/ws",
                additional_headers=headers,
                open_timeout=timeout,
                close_timeout=1,
                ping_interval=None,  # a server may be too busy with a step to answer
                max_size=LARGEST_FRAME,
                proxy=None if urlsplit(url).hostname in LOOPBACK else True,
            )
            self._socket = self._held.enter_context(connecting)
        except (OSError, WebSocketException) as error:
            raise Ungraded(f"the server at {url} could not be reached ({error})") from None

    def call(self, kind: str, data: Mapping[str, Any]) -> Step:
        """Send one message to the server and return its answer. `kind` is "reset" or "step"."""
        try:
            with suppress(ConnectionClosed):  # a full server says so and hangs up; that is read below
                self._socket.send(json.dumps({"type": kind, "data": data}))
            frame = json.loads(self._socket.recv(self.timeout))
            if frame["type"] == "error":
                raise self._error(frame["data"])
            return Step.model_validate(frame["data"])
        except TimeoutError:
            raise Ungraded(f"the server at {self.url} timed out (the option timeout)") from None
        except (OSError, WebSocketException):
            raise Ungraded(f"the server at {self.url} hung up") from None
        except (ValidationError, ValueError, LookupError, TypeError, AttributeError):
            raise Ungraded(f"the server at {self.url} sent no observation with a finite reward") from None

    def close(self) -> None:
        """Close the session.

        The server frees the session and then hangs up, so waiting for that leaves room for the next.
        """
        with suppress(OSError, WebSocketException):
            self._socket.send(json.dumps({"type": "close"}))
            self._socket.recv(1)
        self.abort()

    def abort(self) -> None:
        self._held.close()

    def _error(self, data: Mapping[str, Any]) -> Ungraded:
        if data.get("code") == "CAPACITY_REACHED":
            return Full(f"the server at {self.url} has no free session")
        if data.get("code") == "VALIDATION_ERROR":
            problems = [f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in data.get("errors") or ()]
            return Invalid("; ".join(problems) or str(data.get("message")))
        return Ungraded(f"the server at {self.url} failed ({str(data.get('message'))[:300]})")


class Sessions:
    """A pool of as many sessions as the user and the server allow. By default a server allows one."""

    def __init__(self, url: str, limit: int, timeout: float, headers: Mapping[str, str]) -> None:
        self.headers = headers
        self.url = url
        self.timeout = timeout
        self._open = 0
        self._slots = asyncio.Semaphore(limit)
        self._threads = ThreadPoolExecutor(2 * limit)  # a call that was given up on still holds its thread

    def peek(self, reset: Mapping[str, Any], action: Mapping[str, Any] | None = None) -> Step:
        """An episode's first observation or, with an action, its second."""
        deadline = time.monotonic() + self.timeout
        while True:
            try:
                session, first = self._start(reset)
            except Full:
                if time.monotonic() > deadline:
                    raise
                time.sleep(SECONDS_BETWEEN_TRIES)
            else:
                with closing(session):
                    return session.call("step", action) if action else first

    @asynccontextmanager
    async def episode(self, reset: Mapping[str, Any]) -> AsyncIterator[tuple[Session, Step]]:
        session, first = await self._wait_for_session(reset)
        self._open += 1
        try:
            yield session, first
        except BaseException:
            await self.run(session.abort)
            raise
        else:
            await self.run(session.close)
        finally:
            self._open -= 1
            self._slots.release()

    async def run(self, call: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._threads, call, *arguments)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    async def _wait_for_session(self, reset: Mapping[str, Any]) -> tuple[Session, Step]:
        waited = 0.0
        await self._slots.acquire()
        while True:
            try:
                return await self.run(self._start, reset)
            except BaseException as error:
                if not isinstance(error, Full) or waited > self.timeout:
                    self._slots.release()
                    raise
            if self._open:
                await self._slots.acquire()  # the slot that was held is given up for good
            else:
                waited += SECONDS_BETWEEN_TRIES
                await asyncio.sleep(SECONDS_BETWEEN_TRIES)

    def _start(self, reset: Mapping[str, Any]) -> tuple[Session, Step]:
        session = Session(self.url, self.timeout, self.headers)
        try:
            return session, session.call("reset", reset)
        except BaseException:
            session.abort()
            raise
