"""The settings that an adapter was trained with, for the commands that take it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tunewright.adapters.store import find_adapter, read_adapter_record
from tunewright.base.settings import Settings
from tunewright.records.split import adapter_split
from tunewright.records.trust import NEVER_INHERITED, distrusted


def trained_settings(
    source: str | Path, given: Mapping[str, Any], keep_prompt: bool = True
) -> dict[str, Any]:
    """Complete the `given` settings with the base model, task, seeds and options of an adapter's training."""
    record = read_adapter_record(folder := find_adapter(source))
    refused, inherited = distrusted(folder, record), {"model": record.base_model}
    inherited |= {"backend": "torch"} if record.head else {}
    recorded = {key: value for key, value in record.settings.items() if key not in refused}
    task = Settings().locate_in_file(given["task"]) if "task" in given else recorded.get("task")
    if task != record.task:
        return inherited | dict(given)
    keys = ["task", "seed", "split_seed", "skip_bad_rows", *["system_prompt"] * keep_prompt]
    keys += [] if given.get("data") or given.get("test_data") else ["data", "more_data", "test_data"]
    prefixes: tuple[str, ...] = NEVER_INHERITED
    if not given.get("rewards"):
        keys += ["rewards", "judge", "judge_url"]
    else:
        prefixes += ("reward.", "judge.", "sandbox")
    inherited |= {key: recorded[key] for key in keys if key in recorded}
    options = {k: v for k, v in recorded.get("options", {}).items() if not k.startswith(prefixes)}
    options = {key: value for key, value in options.items() if f"-o {key}" not in refused}
    settings: dict[str, Any] = inherited | dict(given) | {"options": options | given.get("options", {})}
    if record.shape:
        settings["trained_shape"] = record.shape["name"]
    if split := adapter_split(folder, record, settings):
        settings.setdefault("earlier_split", split)
    return settings


def in_calibrated_precision(settings: Mapping[str, Any], source: str | Path | None) -> dict[str, Any]:
    """The settings with the `dtype` in which the adapter's threshold holds, unless they name one."""
    runs_here = source and settings.get("backend") in (None, "torch", "mlx")
    calibration = read_adapter_record(find_adapter(str(source))).calibration if runs_here else None
    if not calibration or "float" not in (dtype := calibration.precision.partition(" ")[0]):
        return dict(settings)
    return {**settings, "options": {"backend.dtype": dtype, **settings.get("options", {})}}
