"""Errors that reach the user as one message, which names the cause and the remedy."""

import difflib
import errno
import importlib.util
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# safetensors and tokenizers pass on only the system's words, and NumPy has its own.
NO_ROOM_WORDS = re.compile("|".join([*map(os.strerror, NO_ROOM), r"\d+ requested and \d+ written"]))


class TunewrightError(Exception):
    """The base class of Tunewright's errors. The message names the cause and the remedy."""

    exit_code = 1


class InputError(TunewrightError):
    """Raised for bad usage or bad input. The command exits with the code 2."""

    exit_code = 2


class RunError(TunewrightError):
    """Raised when work has started and cannot finish. The command exits with the code 1."""


class DiskFull(RunError):
    """A write found no room."""


class Ungraded(TunewrightError):
    """Raised by a task or a reward when infrastructure, not the model, failed. The episode gets no score."""


class OutOfMemory(RunError):
    """Raised by a backend when a batch does not fit. Training retries with smaller micro-batches."""


def is_disk_full(error: BaseException | None) -> bool:
    """Whether a write that found no room is behind an error, whichever library reports it."""
    while error is not None:
        if isinstance(error, OSError) and error.errno in NO_ROOM:
            return True
        if not isinstance(error, TunewrightError) and NO_ROOM_WORDS.search(str(error)):
            return True
        error = error.__cause__
    return False


def check_format(stored: Mapping[str, Any], newest: int, where: object) -> int:
    """Return the format version of stored values, or refuse one that a later Tunewright wrote."""
    found = stored.get("format_version", 1)
    if found not in range(1, newest + 1):
        raise InputError(
            f"{where} has the format {found!r}, and this Tunewright reads formats up to {newest}. "
            "Upgrade Tunewright."
        )
    return int(found)


def suggest(name: str, known: Iterable[str]) -> str:
    """Return a hint for an error about an unknown name: the closest known name, then all known names."""
    names = sorted(known)
    nearest = difflib.get_close_matches(name, names, n=1)
    hint = f"Did you mean '{nearest[0]}'? " if nearest else ""
    return f"{hint}Known: {', '.join(names) or 'none'}."


def install_command(extra: str) -> str:
    """Return the command that installs one of Tunewright's extras, for use in an error message."""
    return f"pip install '.[{extra}]' (in your Tunewright checkout)"


def require(module: str, extra: str, purpose: str) -> None:
    """Raise InputError, with the command that installs `extra`, unless `module` is installed."""
    if importlib.util.find_spec(module) is None:
        raise InputError(f"{purpose} needs the '{extra}' extra. Install it: {install_command(extra)}")
