"""Loading and calling the user's own Python, which may print, exit or hang."""

import asyncio
import importlib.util
import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, redirect_stdout
from pathlib import Path
from types import FrameType
from typing import Any

from tunewright.base.errors import InputError, suggest
from tunewright.base.process import handling


class TookTooLong(BaseException):
    """Not an Exception, so that the user's own `except Exception` lets it through."""


def is_in_file(spec: str) -> bool:
    """Whether a name is written as FILE.py:NAME."""
    return spec.rpartition(":")[0].endswith(".py")


def load_from_file(path: Path, name: str, what: str, kind: str) -> Any:
    """The function or class of that name in a file. `what` it is for and its `kind` are for messages."""
    spec = importlib.util.spec_from_file_location(f"tunewright_{what}_{path.stem}", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise InputError(f"The {what} file {path} does not exist. Give a {what} as FILE.py:{kind.upper()}.")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # last, so that no sibling hides a library that we import later
    try:
        with prints_to_stderr():
            spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise InputError(f"{path} failed to load ({type(error).__name__}: {error}). Fix the file.") from error
    found = {key: value for key, value in vars(module).items() if callable(value)}
    if name not in found:
        raise InputError(f"{path} has no {kind} '{name}'. {suggest(name, found)}")
    return found[name]


_redirections: list[ExitStack] = []


@contextmanager
def prints_to_stderr() -> Iterator[None]:
    """Keep stdout for results. Blocks of coroutines end in any order, so each undoes the newest change."""
    _redirections.append(ExitStack())
    _redirections[-1].enter_context(redirect_stdout(sys.stderr))
    try:
        yield
    finally:
        _redirections.pop().close()


@contextmanager
def interruptible(seconds: float) -> Iterator[None]:
    """Let a time limit, Ctrl-C or SIGTERM end code that blocks the event loop. Only on the main thread.

    The code stays on this thread, since rewards use signals and connections that work on no other.
    """
    on_interrupt = signal.getsignal(signal.SIGINT)

    def give_up(*_: object) -> None:
        raise TookTooLong

    def stop(number: int, frame: FrameType | None) -> None:
        assert callable(on_interrupt)
        on_interrupt(number, frame)
        # Those that are ready would each block in turn before the cancellation reached them.
        for task in asyncio.all_tasks():
            if not task.cancelling():
                task.cancel()
        raise asyncio.CancelledError

    # A background job ignores Ctrl-C, and there SIGTERM raises at once.
    stopping = handling(signal.SIGINT, stop) if callable(on_interrupt) else nullcontext(False)
    alarm = handling(signal.SIGALRM, give_up) if hasattr(signal, "SIGALRM") else nullcontext(False)  # Windows
    with stopping, alarm as is_handled:
        earlier = signal.setitimer(signal.ITIMER_REAL, seconds, seconds) if is_handled else None
        try:
            yield
        finally:
            if earlier:
                signal.setitimer(signal.ITIMER_REAL, *earlier)
