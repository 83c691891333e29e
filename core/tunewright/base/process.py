"""How the process runs its work: coroutines side by side, signals, memory and the garbage collector."""

import asyncio
import gc
import signal
import threading
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FrameType
from typing import TypeVar

import psutil

T = TypeVar("T")
R = TypeVar("R")
Handler = Callable[[int, FrameType | None], None]

CGROUP = Path("/sys/fs/cgroup")
# The files of a container's memory limit and use, and the name of its idle file cache. Version 2, then 1.
CGROUP_MEMORY = [
    ("memory.max", "memory.current", "inactive_file"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "total_inactive_file"),
]


def available_memory() -> int:
    """The bytes that this process can still take. In a container, psutil alone gives those of the host."""
    available = int(psutil.virtual_memory().available)
    for limit, used, idle in CGROUP_MEMORY:
        with suppress(OSError, ValueError):  # no such cgroup, or the limit "max"
            room = int((CGROUP / limit).read_text()) - int((CGROUP / used).read_text())
            stats = dict(map(str.split, (CGROUP / limit).with_name("memory.stat").read_text().splitlines()))
            available = min(available, max(room + int(stats.get(idle, 0)), 0))
    return available


async def map_bounded(work: Callable[[T], Awaitable[R]], items: Sequence[T], limit: int) -> list[R]:
    """Await `work` on every item, at most `limit` at a time, and return the results in order.

    If one call fails, the others are cancelled.
    """
    results: dict[int, R] = {}
    pending = iter(enumerate(items))

    async def worker() -> None:
        for index, item in pending:
            results[index] = await work(item)

    workers = [asyncio.ensure_future(worker()) for _ in range(min(max(limit, 1), len(items)))]
    try:
        await asyncio.gather(*workers)
    finally:
        for task in workers:
            task.cancel()
        await asyncio.gather(*workers, return_exceptions=True)
    return [results[index] for index in range(len(items))]


@contextmanager
def sigterm_as_ctrl_c() -> Iterator[None]:
    def interrupt(_: int, frame: FrameType | None) -> None:
        # While an event loop runs, its own handler cancels the work in good order.
        handler = signal.getsignal(signal.SIGINT)
        (handler if callable(handler) else signal.default_int_handler)(signal.SIGINT, frame)

    with handling(signal.SIGTERM, interrupt):
        yield


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Delay Ctrl-C and SIGTERM until the `with` block has ended."""
    held: list[int] = []

    def hold(number: int, _: FrameType | None) -> None:
        held.append(number)

    with handling(signal.SIGINT, hold), handling(signal.SIGTERM, hold):
        yield
    if held:
        signal.raise_signal(held[0])


@contextmanager
def handling(number: int, handler: Handler) -> Iterator[bool]:
    previous = signal.getsignal(number)
    if previous is None or threading.current_thread() is not threading.main_thread():
        yield False  # Python can put back only its own handlers, and only on the main thread
        return
    signal.signal(number, handler)
    try:
        yield True
    finally:
        signal.signal(number, previous)


@contextmanager
def collector_paused() -> Iterator[None]:
    """Pause garbage collection, which otherwise takes a third of the time of reading a large file."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            if not gc.get_freeze_count():
                # This moves the new objects to the oldest generation, and saves two searches of them.
                gc.freeze()
                gc.unfreeze()
            gc.enable()
