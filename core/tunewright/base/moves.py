"""Finding the files that a run names after its project folder has been moved or copied."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")
DEEPEST_ADAPTER = 3  # RUN/stages/NAME/adapter


def enclosing_run(adapter: Path) -> Path | None:
    """The run folder that an adapter's folder lies in, if the run itself put it there."""
    folder = adapter.resolve()
    around = [folder.parent] if folder.name == "adapter" else []
    if (
        around
        and len(folder.parents) > DEEPEST_ADAPTER
        and folder.parents[1].name in ("stages", "checkpoints")
    ):
        around.append(folder.parents[DEEPEST_ADAPTER - 1])
    return next((run for run in around if (run / "run.json").is_file()), None)


def follow_move(value: T, folders: Sequence[str], run: Path) -> T:
    """JSON values that a run wrote in one of `folders`, with their paths as they are from `run`.

    Each absolute path is looked for at the same place relative to the run. If nothing is there, it stays.
    """
    now = run.resolve()
    left = [Path(folder) for folder in reversed(folders) if Path(folder) != now]

    def follow(inner: Any) -> Any:
        if isinstance(inner, Mapping):
            return {
                follow(key): each if key == "system_prompt" else follow(each) for key, each in inner.items()
            }
        if isinstance(inner, list):
            return [follow(each) for each in inner]
        if not isinstance(inner, str) or not inner.startswith(os.sep):
            return inner
        file, colon, name = inner.rpartition(":")  # as in FILE.py:FUNCTION and FOLDER:SPLIT
        for path, suffix in [(inner, ""), *([(file, colon + name)] if colon else [])]:
            for before in left:
                if moved := _moved(Path(path), before, now):
                    return moved + suffix
        return inner

    followed: T = follow(value) if left else value
    return followed


def _moved(path: Path, before: Path, now: Path) -> str | None:
    moved = os.path.normpath(now / os.path.relpath(path, before))
    if before.is_relative_to(path) and path.exists() and Path(moved, before.relative_to(path)) != now:
        return None  # a run has folders above it wherever it lies, so these prove no move
    return moved if os.path.exists(moved) else None  # noqa: PTH110 - it takes any text
