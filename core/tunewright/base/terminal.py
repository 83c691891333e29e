"""Results on stdout and progress on stderr. Text is never read as markup or as escape codes."""

import json
import logging
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import click
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

stdout = Console(markup=False, highlight=False, emoji=False)
"""The rich console for results. It prints text as it is, without markup."""

log = logging.getLogger(__name__)
stderr = Console(stderr=True, markup=False, highlight=False, emoji=False)
"""The rich console for progress and warnings. It prints text as it is, without markup."""

SECONDS_BETWEEN_LINES = 20
FEWEST_TIMED = 3  # the first of a batch takes as long as all of it, so fewer say little about the rate
CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Escape the control characters in `text`, so that printing it cannot control the terminal."""
    return CONTROL.sub(lambda match: ascii(match.group())[1:-1], text)


def print_json(value: Any) -> None:
    """Print a value to stdout as indented JSON."""
    click.echo(json.dumps(value, indent=2, allow_nan=False))


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60}h {minutes % 60:02}m"
    return f"{minutes}m {rest:02}s" if minutes else f"{rest}s"


@contextmanager
def progress_bar(label: str, total: int | None, done: int = 0) -> Iterator[Callable[..., None]]:
    """Show progress on stderr. Yields a function `advance(note="")` to call after each unit of work."""
    if not (stderr.is_terminal and log.isEnabledFor(logging.INFO)):
        yield _lines(label, total, done)
        return
    bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
        TextColumn("{task.fields[note]}", markup=False),
        console=stderr,
        speed_estimate_period=600,
        refresh_per_second=2,
        redirect_stdout=False,
    )
    with bar:
        task = bar.add_task(label, total=total, completed=done, note="")
        yield lambda note="": bar.update(task, advance=1, note=note)


def _lines(label: str, total: int | None, first: int) -> Callable[..., None]:
    started = printed = time.monotonic()
    done = first

    def advance(note: str = "") -> None:
        nonlocal done, printed
        done += 1
        now = time.monotonic()
        if now - printed < SECONDS_BETWEEN_LINES or done < first + FEWEST_TIMED or done == total:
            return
        printed = now
        left = (
            f"/{total}, {duration((now - started) / (done - first) * (total - done))} left" if total else ""
        )
        log.info(f"{label}: {done}{left}  {note}".rstrip())

    return advance


@contextmanager
def quietly(module: str | None = None) -> Iterator[None]:
    """Log no warnings, or none of one module, as when a file is read again of which all has been said."""
    logger = logging.getLogger(module)
    before = logger.level if module else logger.manager.disable
    mute = logger.setLevel if module else logging.disable
    mute(logging.ERROR if module else logging.WARNING)
    try:
        yield
    finally:
        mute(before)
