"""Metrics to Trackio."""

import os
import sys
from collections.abc import Mapping
from contextlib import redirect_stdout
from typing import Any

from huggingface_hub import HfApi
from huggingface_hub.errors import RepositoryNotFoundError

from tunewright import Context, InputError, Options
from tunewright.host.tracker import TrackedRun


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
