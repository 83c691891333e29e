"""Errors that reach the user as one message, which names the cause and the remedy."""

import difflib
import importlib.util
from collections.abc import Iterable


class TunewrightError(Exception):
    exit_code = 1


class InputError(TunewrightError):
    """Bad usage or bad input."""

    exit_code = 2


class RunError(TunewrightError):
    """Work that started and could not finish."""


class Ungraded(TunewrightError):
    """Raised by a task or a reward when infrastructure, not the model, failed. The episode gets no score."""


class OutOfMemory(RunError):
    """Raised by a backend when a batch does not fit. Training retries with smaller micro-batches."""


def suggest(name: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the nearest known one, then all of them."""
    names = sorted(known)
    nearest = difflib.get_close_matches(name, names, n=1)
    hint = f"Did you mean '{nearest[0]}'? " if nearest else ""
    return f"{hint}Known: {', '.join(names) or 'none'}."


def install_command(extra: str) -> str:
    return f"pip install '.[{extra}]' (in your Tunewright checkout)"


def require(module: str, extra: str, purpose: str) -> None:
    """Stop with the install command unless `module`, which `extra` provides, is installed."""
    if importlib.util.find_spec(module) is None:
        raise InputError(f"{purpose} needs the '{extra}' extra. Install it: {install_command(extra)}")
