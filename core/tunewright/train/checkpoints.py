"""A stage's checkpoints. Each is a folder that appears whole or not at all, and is an adapter too.

The schedule, the order of the data and every random draw follow from the seed and the step.
"""

import json
import logging
import re
import shutil
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from tunewright.adapters.adapter import Adapter
from tunewright.adapters.store import load_adapter, save_adapter
from tunewright.base.arrays import Floats
from tunewright.base.errors import InputError, RunError
from tunewright.base.files import atomic_folder, file_hash, write_atomic, write_json
from tunewright.base.process import uninterrupted
from tunewright.base.text import short_hash
from tunewright.compute.policy import State
from tunewright.train.training import Diverged, Training

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
OPTIMIZER, PROGRESS = "optimizer.safetensors", "progress.json"
CHECKPOINT_SECONDS = 120


@dataclass(frozen=True)
class Checkpoint:
    state: State
    history: list[dict[str, Any]]  # a line for each step so far
    validations: list[dict[str, Any]]
    examples: str  # a hash of what is trained on
    divergences: list[int]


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
            raise Diverged(f"The weights are no longer finite at step {step}.")
        progress = {
            "format_version": FORMAT_VERSION,
            "step": step,
            "optimizer_step": state.step,
            "adapter": state.adapter.digest(),
            "examples": checkpoint.examples,
            "history": checkpoint.history,
            "validations": checkpoint.validations,
            "divergences": checkpoint.divergences,
        }
        with atomic_folder(self.path(step)) as partial:
            save_adapter(state.adapter, partial / "adapter")
            write_atomic(partial / OPTIMIZER, save({k: np.ascontiguousarray(v) for k, v in moments.items()}))
            progress["files"] = _file_hashes(partial)
            write_json(partial / PROGRESS, progress | {"checksum": short_hash(json.dumps(progress))})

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
            except (InputError, SafetensorError, OSError, ValueError, KeyError, TypeError) as error:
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
        _check_files(folder, progress)
        adapter, moments = load_adapter(folder), load_file(folder / OPTIMIZER)
        if adapter.digest() != progress["adapter"]:
            raise ValueError("its weights are not those that were saved")
        first, second = (
            {key.removeprefix(prefix): value for key, value in moments.items() if key.startswith(prefix)}
            for prefix in ("first.", "second.")
        )
        if "files" not in progress:
            _check_moments(adapter, first, second)
        state = State(adapter, first, second, progress["optimizer_step"])
        history, validations, examples = (progress[key] for key in ("history", "validations", "examples"))
        return Checkpoint(state, history, validations, examples, progress.get("divergences", []))


def _file_hashes(folder: Path) -> dict[str, str]:
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): file_hash(path) for path in files}


def _check_files(folder: Path, progress: Mapping[str, Any]) -> None:
    """Raises ValueError. Checkpoints of the first release have no checksums."""
    content = {key: value for key, value in progress.items() if key != "checksum"}
    if progress.keys() & {"files", "checksum"} and progress.get("checksum") != short_hash(
        json.dumps(content)
    ):
        raise ValueError(f"{PROGRESS} is not as it was saved")
    for name, saved in progress.get("files", {}).items():
        if file_hash(folder / name) != saved:
            raise ValueError(f"{name} is not as it was saved")
    if len(progress["history"]) != progress["step"]:
        raise ValueError(f"{PROGRESS} lacks some of its steps")


def _check_moments(adapter: Adapter, first: Mapping[str, Floats], second: Mapping[str, Floats]) -> None:
    """What can be told of an optimiser's file without a checksum. Raises ValueError."""
    shapes = {key: weight.shape for key, weight in adapter.weights.items()}
    if (first or second) and any({k: v.shape for k, v in part.items()} != shapes for part in (first, second)):
        raise ValueError(f"{OPTIMIZER} does not fit the weights")
    for key, mean in first.items():
        # Adam's mean gradient cannot outgrow the root of its mean square by much, unless that underflows.
        bound = 100 * np.sqrt(np.abs(second[key])) + 1e-6
        if not (
            np.isfinite(second[key]).all() and (second[key] >= 0).all() and (np.abs(mean) <= bound).all()
        ):
            raise ValueError(f"{OPTIMIZER} holds values that no training gives")


class Checkpointer:
    """Saves a training stage's checkpoints when they are due, and restores the newest one on resuming."""

    def __init__(self, training: Training) -> None:
        self.training = training
        self.checkpoints = Checkpoints(training.run.folder / "checkpoints", training.name)
        self.saved_step, self.saved_at = 0, time.monotonic()

    def restore(self) -> State | None:
        """Take the stage's history back to the newest checkpoint, and return its state, if there is one."""
        training, checkpoint = self.training, self.checkpoints.latest()
        if checkpoint is None:
            training.rewind([])
            return None
        if checkpoint.examples != training.digest:
            raise InputError(
                f"The examples of '{training.name}' are not those that its checkpoint was trained on. "
                "Put the task and its data back as they were, or start a new run with another --out."
            )
        training.rewind(checkpoint.history, checkpoint.validations)
        self.saved_step, training.divergences = len(checkpoint.history), checkpoint.divergences
        log.info(f"{training.name}: going on after step {self.saved_step} of {training.steps}.")
        return checkpoint.state

    def go_back(self, step: int) -> State | None:
        """Forget all that came after a saved step, and return its state. Step 0 has none."""
        training = self.training
        self.checkpoints.prune([saved for saved in self.checkpoints.steps() if saved <= step])
        # A kill from here on resumes at the earlier rate, and meets the same divergence again.
        checkpoint = self.checkpoints.latest()
        self.saved_step = step = len(checkpoint.history) if checkpoint else 0
        training.rewind(training.history[:step], [v for v in training.validations if v["step"] <= step])
        return checkpoint.state if checkpoint else None

    def is_due(self) -> bool:
        """Whether a checkpoint is due after the latest step. Every process must call this, and all agree."""
        training, every = self.training, self.training.options.checkpoint_every
        if len(training.history) == training.steps:
            return True
        if every:
            return len(training.history) % every == 0
        return any(training.world.gather(time.monotonic() - self.saved_at > CHECKPOINT_SECONDS))

    def save(self, get_state: Callable[[], State]) -> None:
        """Save a checkpoint of the latest step, unless there is one, and delete those no longer needed."""
        training, checkpoints = self.training, self.checkpoints
        step = len(training.history)
        if step == self.saved_step:
            return
        with uninterrupted():
            state = get_state()
            state = replace(state, adapter=training.described(state.adapter))
            checkpoints.save(
                Checkpoint(
                    state, training.history, training.validations, training.digest, training.divergences
                )
            )
            self.saved_step, self.saved_at = step, time.monotonic()
            earlier = [saved for saved in checkpoints.steps() if saved <= step]
            newest = earlier[-training.options.keep_checkpoints :]
            checkpoints.prune([*newest, training.best_step or step])
