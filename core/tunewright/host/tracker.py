"""Trackers: where training metrics go besides the run folder."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from tunewright.base.errors import InputError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrackedRun:
    """What a tracker is told about a run: its id, its folder and its settings."""

    id: str  # the same when the run is resumed
    folder: Path
    config: Mapping[str, Any]


class Tracker(Protocol):
    """Sends training metrics to an experiment tracker. A `close` method, if any, is called at the end."""

    def start(self, run: TrackedRun) -> None:
        """Called before the first stage. An error here stops the run."""

    def log(self, stage: str, step: int, metrics: Mapping[str, float]) -> None:
        """Record a step's metrics. Step 0 is a stage's first validation. A run may repeat some steps."""


class Trackers:
    """Sends metrics to all of a run's trackers.

    The run folder has every figure, so a tracker that fails midway is dropped and the run goes on.
    """

    def __init__(self, trackers: Mapping[str, Tracker] | None = None) -> None:
        self.working = dict(trackers or {})

    def start(self, run: TrackedRun) -> None:
        for name, tracker in self.working.items():
            try:
                tracker.start(run)
            except Exception as error:
                raise InputError(
                    f"The tracker '{name}' did not start ({error}). Fix that or drop it, and add --resume."
                ) from error

    def log(self, line: Mapping[str, Any], prefix: str = "") -> None:
        numbers = {prefix + k: v for k, v in line.items() if k != "step" and isinstance(v, int | float)}
        for name, tracker in list(self.working.items()):
            try:
                tracker.log(line["stage"], line["step"], numbers)
            except Exception as error:
                log.warning(f"The tracker '{name}' failed ({error}). The run goes on without it.")
                del self.working[name]
