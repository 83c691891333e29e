"""Ctrl-C and SIGTERM stop a run at once, except while its weights or its files are half changed."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

Handler = Callable[[int, FrameType | None], None]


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
