"""The trackers for TensorBoard, Trackio and Weights & Biases. Each imports its library when it starts."""

import os
import sys
import time
from collections.abc import Mapping
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any, Literal

from huggingface_hub import HfApi
from huggingface_hub.errors import RepositoryNotFoundError

from tunewright import Context, InputError, Options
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


class TrackioOptions(Options):
    """Where Trackio keeps the metrics."""

    project: str = "tunewright"
    """The Trackio project that the run is logged under."""
    space_id: str | None = None
    """A Hugging Face Space to log to. Without one, the metrics stay on this machine."""
    public: bool = False
    """Let anyone see the Space, which shows the run's file paths and system prompt."""


class TrackioTracker:
    """Logs a run to Trackio's database on this machine, or to a Space."""

    def __init__(self, options: TrackioOptions, context: Context) -> None:
        self.options = options
        self.run: Any = None

    def start(self, run: TrackedRun) -> None:
        import trackio

        space_id = self.options.space_id or os.environ.get("TRACKIO_SPACE_ID")
        if space_id and not self.options.public:
            _check_private(space_id)
        with redirect_stdout(sys.stderr):  # stdout is for results
            self.run = trackio.init(
                self.options.project,
                name=f"{run.folder.name}-{run.id}",
                space_id=self.options.space_id,
                private=not self.options.public,
                config=dict(run.config),
                resume="allow",
                embed=False,
                capture_console=False,
            )

    def log(self, stage: str, step: int, metrics: Mapping[str, float]) -> None:
        self.run.log({f"{stage}/{name}": value for name, value in metrics.items()}, step=step)

    def close(self) -> None:
        if self.run is not None:
            import trackio

            with redirect_stdout(sys.stderr):
                trackio.finish()


def _check_private(space_id: str) -> None:
    """Refuse an existing Space that is public.

    Trackio's own `private` applies only to a Space that it creates.
    """
    hub = HfApi()
    name = space_id if "/" in space_id else f"{hub.whoami(cache=True)['name']}/{space_id}"
    try:
        private = hub.space_info(name).private
    except RepositoryNotFoundError:
        return
    if not private:
        raise InputError(
            f"the Space {name} is public, and would show the run's file paths and system prompt; "
            "make it private in its settings, or add -o tracker.trackio.public=true"
        )


class WandbOptions(Options):
    project: str = "tunewright"
    """The Weights & Biases project that the run is logged under."""
    entity: str | None = None
    """The team or user. By default your own."""
    mode: Literal["online", "offline"] | None = None
    """`offline` only writes into the run folder, for `wandb sync`. By default WANDB_MODE decides."""


class WandbTracker:
    def __init__(self, options: WandbOptions, context: Context) -> None:
        self.options = options
        self.run: Any = None
        self.stages: set[str] = set()

    def start(self, run: TrackedRun) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # it would go to a third party
        import wandb

        self.run = wandb.init(
            **self.options.model_dump(),
            id=run.id,
            name=run.folder.name,
            dir=run.folder,
            config=dict(run.config),
            resume="allow",
            # The console can show rows of the user's data, and only metrics were asked for.
            settings=wandb.Settings(console="off", disable_git=True, save_code=False),
        )

    def log(self, stage: str, step: int, metrics: Mapping[str, float]) -> None:
        if stage not in self.stages:
            # Its own step counter only goes up, and ours starts again with each stage.
            self.stages.add(stage)
            self.run.define_metric(f"{stage}/*", step_metric=f"{stage}/step")
        self.run.log({f"{stage}/{name}": value for name, value in {**metrics, "step": step}.items()})

    def close(self) -> None:
        if self.run is not None:
            self.run.finish()
