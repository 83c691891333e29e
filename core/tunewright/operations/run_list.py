"""`runs`: the runs in a folder, and how they differ."""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from tunewright.adapters.store import load_adapter
from tunewright.base.errors import InputError
from tunewright.evaluate.conclusion import conclusion_of
from tunewright.records.run import RUN_FILE, Recipe, RunRecord, kept_evaluations
from tunewright.run.folder import LOCK

DAMAGE = (InputError, OSError, ValueError, LookupError, TypeError, AttributeError)
SHOWN_APART = {"data", "more_data", "test_data", "options", "stages"}
Entry = dict[str, Any]


def list_runs(folder: str | Path = "runs") -> list[Entry]:
    """The runs in `folder` and in its folders, oldest first.

    Each has its `name`, `state`, `stages`, `task`, `data`, `conclusion`, and the `settings` in which it
    differs from the others. A run without an evaluation has the conclusion of the newest one of its adapter.
    """
    root = Path(folder).expanduser()
    if not root.is_dir():
        raise InputError(f"There is no folder {folder}. Name the folder that holds your runs.")
    found = [path.parent for depth in range(3) for path in root.glob("*/" * depth + RUN_FILE)]
    visible = [run for run in found if not any(part[0] == "." for part in run.relative_to(root).parts)]
    entries = sorted((_entry(run, root) for run in visible), key=lambda run: (run["started"], run["name"]))
    measured = {digest: run["conclusion"] for run in entries if (digest := run.pop("measured", None))}
    for run in entries:
        if measured and not run["conclusion"] and (Path(run["folder"]) / "adapter").is_dir():
            with suppress(*DAMAGE):
                run["conclusion"] = measured.get(load_adapter(run["folder"]).digest())
    _keep_differences(entries)
    return entries


def _entry(run: Path, root: Path) -> Entry:
    name = run.relative_to(root).as_posix() if run != root else root.resolve().name
    entry: Entry = {"name": name, "folder": str(run), "state": "damaged", "started": "", "stages": []}
    entry |= {"task": None, "data": [], "conclusion": None, "settings": {}}
    with suppress(*DAMAGE):
        record = RunRecord.find(run)
        assert record is not None
        config = Recipe.model_validate(record.to_json()["config"])
        files = [config.data, *config.more_data, config.test_data]
        entry |= {"task": config.task, "data": list(filter(None, files)), "settings": _settings(config)}
        entry |= {"stages": [stage.kind for stage in config.stages], "started": record.started}
        entry["options"] = {k: v for k, v in config.options.items() if not k.startswith("train.")}
        for file in kept_evaluations(run)[:1]:
            result = json.loads(file.read_bytes())
            entry |= {
                "conclusion": conclusion_of(result),
                "measured": result["models"][-1].get("adapter_hash"),
            }
        entry["state"] = _state(run, record)
    return entry


def _state(run: Path, record: RunRecord) -> str:
    if record.status != "running":
        return record.status
    try:
        with FileLock(run / LOCK, blocking=False):
            return "killed"  # its process had no time to say that it stopped
    except (Timeout, OSError):
        return "running"


def _settings(config: Recipe) -> dict[str, Any]:
    settings = config.model_dump(mode="json", exclude=SHOWN_APART)
    for stage in config.stages:
        settings |= {
            f"{stage.name}.{key}": value for key, value in stage.options.items() if key != "adapters"
        }
    return settings


def _keep_differences(entries: Sequence[Entry]) -> None:
    """Keep the settings on which two runs disagree. A stage's are compared among the runs that have it."""
    every = [(run["settings"], run.pop("options", {})) for run in entries]
    for run, (settings, options) in zip(entries, every, strict=True):
        differing = {k: v for k, v in settings.items() if any(other.get(k, v) != v for other, _ in every)}
        differing |= {k: v for k, v in options.items() if any(s and o.get(k) != v for s, o in every)}
        run["settings"] = {key: value for key, value in differing.items() if value not in (None, [], {})}
