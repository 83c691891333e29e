"""The settings that every operation shares: which task, data, model and backend."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import Field, field_validator

from tunewright.base.options import Options

SECTIONS = ("train", "backend", "judge", "sandbox", "reward", "tracker", "publisher")


class Settings(Options):
    """What the user asked for, as plain values. It builds nothing."""

    task: str | None = None
    """The task's name."""
    data: str | None = None
    """A data file or Hub dataset. A part of it is held out."""
    test_data: str | None = None
    """A file to evaluate on whole, in place of the held-out part."""
    model: str | None = None
    """The base model: a Hub id or a folder. By default, one that suits the hardware."""
    backend: str | None = None
    """By default mlx on Apple Silicon and torch elsewhere."""
    seed: int = 0
    split_seed: int = 0
    """Decides which rows of `data` are held out. Apart from `seed`, so that a new seed leaks no row."""
    rewards: list[str] = []
    """SPEC[@WEIGHT], in place of the task's own rewards."""
    judge: str | None = None
    """PROVIDER:MODEL."""
    judge_url: str | None = None
    trackers: list[str] = []
    """Where else the training metrics go."""
    system_prompt: str | None = None
    """Takes the place of the task's system prompt."""
    skip_bad_rows: bool = False
    options: dict[str, Any] = {}
    """Bare keys go to the task; `train.`, `backend.`, `judge.`, `sandbox.`, `reward.NAME.` to the others."""
    folder: Path | None = Field(default=None, exclude=True)
    """What relative paths are relative to."""

    @field_validator("options")
    @classmethod
    def _flatten_sections(cls, options: dict[str, Any]) -> dict[str, Any]:
        flat: dict[str, Any] = {}
        for key, value in options.items():
            flat |= _flatten(key, value) if key.split(".")[0] in SECTIONS else {key: value}
        return flat

    def section(self, name: str) -> dict[str, Any]:
        """The options under `name.`, without that prefix."""
        prefix = f"{name}."
        return {k.removeprefix(prefix): v for k, v in self.options.items() if k.startswith(prefix)}

    def task_options(self) -> dict[str, Any]:
        prefixes = tuple(f"{name}." for name in SECTIONS)
        return {key: value for key, value in self.options.items() if not key.startswith(prefixes)}

    def locate(self, source: str) -> str:
        """The absolute path of `source` if it is here; otherwise it may be a Hub id, and stays as it is."""
        path = (self.folder or Path()) / Path(source).expanduser()
        return str(path.resolve()) if os.path.exists(path) else source  # noqa: PTH110 - it takes any text


def _flatten(key: str, value: Any) -> dict[str, Any]:
    """TOML tables become dotted keys, down to the option itself, whose value may be a table too."""
    parts = key.split(".")
    depth = 3 if parts[0] in ("reward", "tracker") else 2
    if not isinstance(value, Mapping) or len(parts) >= depth:
        return {key: value}
    return {k: v for name, inner in value.items() for k, v in _flatten(f"{key}.{name}", inner).items()}
