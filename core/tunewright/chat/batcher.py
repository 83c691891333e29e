"""Concurrent coroutines share one policy's batch."""

import asyncio
from collections.abc import AsyncGenerator
from concurrent.futures import Executor

from tunewright.compute.policy import Event, Policy, Request

# Turns of the event loop that let finished episodes submit their next request before the next step.
SETTLE = 8


class Batcher:
    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.executor: Executor | None = (
            None  # a server sets this, to keep answering while the model computes
        )
        self._joining: list[tuple[Request, asyncio.Queue[Event | Exception]]] = []
        self._active: dict[int, asyncio.Queue[Event | Exception]] = {}
        self._listening: set[asyncio.Queue[Event | Exception]] = set()
        self._pump: asyncio.Task[None] | None = None

    @property
    def in_flight(self) -> int:
        return len(self._joining) + len(self._active)

    async def stream(self, request: Request) -> AsyncGenerator[Event, None]:
        """The request's tokens as they come. Closing the generator frees its place in the batch."""
        queue: asyncio.Queue[Event | Exception] = asyncio.Queue()
        self._joining.append((request, queue))
        self._listening.add(queue)
        if self._pump is None or self._pump.done():
            self._pump = asyncio.create_task(self._run())
        try:
            while True:
                event = await queue.get()
                if isinstance(event, Exception):
                    raise event
                yield event
                if event.finish:
                    return
        finally:
            self._listening.discard(queue)

    async def _run(self) -> None:
        while self.in_flight:
            for _ in range(SETTLE):
                await asyncio.sleep(0)
            self._admit_and_cancel()
            if self._active:
                await self._step()

    def _admit_and_cancel(self) -> None:
        joining, self._joining = self._joining, []
        for request, queue in joining:
            try:
                self._active[self.policy.submit(request)] = queue
            except Exception as error:
                queue.put_nowait(error)
        for request_id, queue in list(self._active.items()):
            if queue not in self._listening:
                self.policy.cancel(request_id)
                del self._active[request_id]

    async def _step(self) -> None:
        try:
            step = self.policy.step
            events = await asyncio.wrap_future(self.executor.submit(step)) if self.executor else step()
        except Exception as error:
            failed, self._active = self._active, {}
            for queue in failed.values():
                queue.put_nowait(error)
            for request_id in failed:
                self.policy.cancel(request_id)
            return
        for event in events:
            self._active[event.request].put_nowait(event)
            if event.finish:
                del self._active[event.request]
