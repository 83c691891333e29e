"""Metrics to Weights & Biases."""

import os
from collections.abc import Mapping
from typing import Any, Literal

from tunewright import Context, Options
from tunewright.host.tracker import TrackedRun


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
