"""A stage's checkpoints. Each is a folder that appears whole or not at all, and is an adapter too.

The schedule, the order of the data and every random draw follow from the seed and the step.
"""

import json
import logging
import re
import shutil
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from tunewright.adapters.store import load_adapter, save_adapter
from tunewright.base.errors import InputError, RunError
from tunewright.base.files import atomic_folder, write_atomic, write_json
from tunewright.compute.policy import State

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
OPTIMIZER, PROGRESS = "optimizer.safetensors", "progress.json"


@dataclass(frozen=True)
class Checkpoint:
    state: State
    history: list[dict[str, Any]]  # a line for each step so far
    validations: list[dict[str, Any]]
    examples: str  # a hash of what is trained on


@dataclass(frozen=True)
class Checkpoints:
    folder: Path
    stage: str

    def path(self, step: int) -> Path:
        return self.folder / f"{self.stage}-step-{step:06}"

    def steps(self) -> list[int]:
        pattern = re.compile(rf"{re.escape(self.stage)}-step-(\d+)")
        return sorted(int(m[1]) for path in self.folder.glob("*") if (m := pattern.fullmatch(path.name)))

    def save(self, checkpoint: Checkpoint) -> None:
        state, step = checkpoint.state, len(checkpoint.history)
        moments = {f"first.{key}": value for key, value in state.first_moments.items()}
        moments |= {f"second.{key}": value for key, value in state.second_moments.items()}
        if not all(
            np.isfinite(value).all() for value in [*state.adapter.weights.values(), *moments.values()]
        ):
            raise RunError(f"The weights are no longer finite at step {step}. Train again with a lower --lr.")
        progress = {
            "format_version": FORMAT_VERSION,
            "step": step,
            "optimizer_step": state.step,
            "adapter": state.adapter.digest(),
            "examples": checkpoint.examples,
            "history": checkpoint.history,
            "validations": checkpoint.validations,
        }
        with atomic_folder(self.path(step)) as partial:
            save_adapter(state.adapter, partial / "adapter")
            write_atomic(partial / OPTIMIZER, save({k: np.ascontiguousarray(v) for k, v in moments.items()}))
            write_json(partial / PROGRESS, progress)

    def prune(self, keep: Collection[int]) -> None:
        for step in set(self.steps()) - set(keep):
            # Hidden first, so that a kill never leaves half a checkpoint under its own name.
            self.path(step).rename(self.folder / f".{self.path(step).name}.old")
        for leftover in self.folder.glob(f".{self.stage}-step-*"):
            shutil.rmtree(leftover, ignore_errors=True)

    def latest(self) -> Checkpoint | None:
        """The newest one that can be read."""
        steps = self.steps()
        for step in reversed(steps):
            try:
                return self._load(self.path(step))
            except (InputError, SafetensorError, OSError, ValueError, KeyError) as error:
                log.warning(f"The checkpoint {self.path(step)} is damaged ({error}).")
        if steps:
            raise InputError(
                f"No checkpoint of '{self.stage}' is whole. To start it anew, delete {self.folder}."
            )
        return None

    def _load(self, folder: Path) -> Checkpoint:
        progress = json.loads((folder / PROGRESS).read_bytes())
        if progress["format_version"] != FORMAT_VERSION:
            raise RunError(f"{folder} has the format {progress['format_version']!r}. Upgrade Tunewright.")
        adapter, moments = load_adapter(folder), load_file(folder / OPTIMIZER)
        if adapter.digest() != progress["adapter"]:
            raise ValueError("its weights are not those that were saved")
        first, second = (
            {key.removeprefix(prefix): value for key, value in moments.items() if key.startswith(prefix)}
            for prefix in ("first.", "second.")
        )
        state = State(adapter, first, second, progress["optimizer_step"])
        return Checkpoint(state, progress["history"], progress["validations"], progress["examples"])
