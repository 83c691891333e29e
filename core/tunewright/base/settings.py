"""The settings that every operation shares: which task, data, model and backend."""

import os
from collections.abc import Mapping
from datetime import date
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, field_validator

from tunewright.base.earlier_split import EarlierSplit
from tunewright.base.options import Options

SECTIONS = ("train", "backend", "judge", "sandbox", "reward", "rival", "tracker", "publisher", "shape")


class Settings(Options):
    """The user's choice of task, data, model, backend and options, as plain values."""

    task: str | None = None
    """The name of the task, or FILE.py:CLASS. With a data file and no task, it is `dataset`."""
    data: str | None = None
    """A data file or Hub dataset to train on. A part of it is held out for validation and the test."""
    more_data: list[str] = []
    """Further files, whose rows all join the training rows of `data`. No row of `data` changes its split."""
    test_data: str | None = None
    """A file whose rows are all used for the test, in place of the held-out part of `data`."""
    model: str | None = None
    """The base model: a Hub id or a folder. By default, one that suits the hardware."""
    student: Literal["auto", "encoder", "decoder"] = "auto"
    """The kind of base model: a sentence encoder, for labels and scores, or a language model. With auto,
    `model` decides it, or else the data.
    """
    backend: str | None = None
    """The backend that runs the model. By default mlx on Apple Silicon and torch elsewhere."""
    seed: int = 0
    """The random seed for the adapter's first weights, the order of examples and sampling."""
    split_seed: int = 0
    """The seed that picks the held-out rows. Changing `seed` alone moves no test row into training."""
    rewards: list[str] = []
    """Rewards to use in place of the task's own. Each is NAME or FILE.py:FUNCTION, with an optional @WEIGHT.
    """
    judge: str | None = None
    """The model that acts as the judge, written as PROVIDER:MODEL."""
    judge_url: str | None = None
    """The address of the server, for an `openai-compatible` judge."""
    trackers: list[str] = []
    """Experiment trackers that also receive the training metrics: trackio, wandb, tensorboard or a plugin."""
    system_prompt: str | None = None
    """A system prompt to use in place of the task's own."""
    constraint: str | dict[str, Any] = "auto"
    """Which replies are possible: auto (the adapter's or the task's), none, choices:A,B, regex:PATTERN, or a
    file with a JSON schema."""
    thinking: Literal["auto", "on", "off", "template"] = "auto"
    """Whether a model that can reason before it answers does so. With auto, an adapter does as it was trained
    to, and otherwise the task's answers decide. With template, the chat template's own default holds."""
    template_arguments: dict[str, bool | int | float | str] = {}
    """Further arguments of the chat template, such as `reasoning_effort`, or the `date` as YYYY-MM-DD."""
    skip_bad_rows: bool = False
    """Leave out and count the rows that cannot be read. By default the first such row is an error."""
    options: dict[str, Any] = {}
    """The options that `-o` sets. A key without a prefix goes to the task, and a key with a prefix such as
    `train.`, `backend.` or `reward.NAME.` goes to that part.
    """
    earlier_split: EarlierSplit | None = Field(default=None, exclude=True)
    """The split of an earlier run, whose rows keep their sides. Tunewright fills this in."""
    trained_shape: str | None = Field(default=None, exclude_if=lambda name: name is None)
    """The shape that an adapter learned, which its test rows have too. Tunewright fills this in."""
    folder: Path | None = Field(default=None, exclude=True)
    """The folder from which relative paths are resolved."""

    @field_validator("constraint", mode="before")
    @classmethod
    def _store_constraint(cls, value: Any) -> Any:
        return value.to_json() if hasattr(value, "to_json") else value

    @field_validator("template_arguments")
    @classmethod
    def _check_arguments(cls, arguments: dict[str, Any]) -> dict[str, Any]:
        for name in arguments:
            if not (name.isidentifier() and name.isascii()):
                raise ValueError(f"'{name}' cannot be the name of a template's argument")
        if "date" not in arguments:
            return arguments
        return arguments | {"date": date.fromisoformat(str(arguments["date"])).isoformat()}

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
        """Return the options without a prefix, which belong to the task."""
        prefixes = tuple(f"{name}." for name in SECTIONS)
        return {key: value for key, value in self.options.items() if not key.startswith(prefixes)}

    def template_overrides(self) -> dict[str, Any]:
        """The arguments of the chat template that the user set."""
        thinking = {"enable_thinking": self.thinking == "on"} if self.thinking in ("on", "off") else {}
        return self.template_arguments | thinking

    def locate(self, source: str) -> str:
        """The absolute path of `source` if it is here; otherwise it may be a Hub id, and stays as it is."""
        path = (self.folder or Path()) / Path(source).expanduser()
        return str(path.resolve()) if os.path.exists(path) else source  # noqa: PTH110 - it takes any text

    def locate_in_file(self, spec: str) -> str:
        """FILE.py:NAME with the file located. Any other name stays as it is."""
        file, colon, rest = spec.rpartition(":")
        return f"{self.locate(file)}:{rest}" if colon else spec


def _flatten(key: str, value: Any) -> dict[str, Any]:
    """TOML tables become dotted keys, down to the option itself, whose value may be a table too."""
    parts = key.split(".")
    depth = 3 if parts[0] in ("reward", "rival", "tracker") else 2
    if not isinstance(value, Mapping) or len(parts) >= depth:
        return {key: value}
    return {k: v for name, inner in value.items() for k, v in _flatten(f"{key}.{name}", inner).items()}
