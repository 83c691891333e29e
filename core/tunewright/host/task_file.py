"""A task that is named as FILE.py:CLASS, and is in no package."""

import inspect
from pathlib import Path
from typing import get_type_hints

from tunewright.base.errors import InputError
from tunewright.base.options import Options
from tunewright.base.user_code import load_from_file
from tunewright.host.plugin import Plugin
from tunewright.play.task import Task


def task_from_file(spec: str) -> Plugin:
    """The class takes no argument, or `options` and `context` as the factory of a plugin does."""
    file, _, name = spec.rpartition(":")
    kind = load_from_file(Path(file), name, "task", "class")
    if not (isinstance(kind, type) and issubclass(kind, Task)) or inspect.isabstract(kind):
        raise InputError(f"'{name}' in {file} must extend tunewright.Task, and have an `examples` method.")
    if len(inspect.signature(kind).parameters) == 2:
        return Plugin(spec, kind, get_type_hints(kind.__init__).get("options", Options))

    def make(*_: object) -> Task:
        return kind()

    make.uses_judge = kind.uses_judge  # type: ignore[attr-defined]
    return Plugin(spec, make)
