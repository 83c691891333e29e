"""Metrics as TensorBoard event files."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tunewright import Context, Options
from tunewright.host.tracker import TrackedRun


class TensorBoardOptions(Options):
    folder: Path | None = None
    """Where runs are gathered, each in a folder of its name. By default `tensorboard/` in the run folder."""


class TensorBoardTracker:
    def __init__(self, options: TensorBoardOptions, context: Context) -> None:
        self.options = options
        self.writer: Any = None

    def start(self, run: TrackedRun) -> None:
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        shared = self.options.folder
        folder = shared / f"{run.folder.name}-{run.id}" if shared else run.folder / "tensorboard"
        self.writer = EventFileWriter(str(folder), flush_secs=5)

    def log(self, stage: str, step: int, metrics: Mapping[str, float]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        event = Event(wall_time=time.time(), step=step)
        for name, value in metrics.items():
            event.summary.value.add(tag=f"{stage}/{name}", simple_value=value)
        self.writer.add_event(event)

    def close(self) -> None:
        if self.writer is not None:
            self.writer.close()
