"""The settings that an adapter was trained with, for the commands that take it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tunewright.adapters.store import find_adapter, read_adapter_record
from tunewright.base.settings import Settings
from tunewright.base.user_code import is_in_file
from tunewright.records.split import adapter_split


def trained_settings(
    source: str | Path, given: Mapping[str, Any], keep_prompt: bool = True
) -> dict[str, Any]:
    """Complete the `given` settings with the base model, task, seeds and options of an adapter's training."""
    record = read_adapter_record(source)
    recorded, inherited = record.settings, {"model": record.base_model}
    # Rewards and task files can run code and spend API keys, so they come only from adapters on this machine.
    trusted = Path(source).expanduser().exists()
    task = Settings().locate_in_file(given["task"]) if "task" in given else record.task
    if task != record.task or (is_in_file(record.task or "") and not trusted):
        return inherited | dict(given)
    keys = ["task", "seed", "split_seed", "skip_bad_rows", *["system_prompt"] * keep_prompt]
    keys += [] if given.get("data") or given.get("test_data") else ["data", "more_data", "test_data"]
    prefixes: tuple[str, ...] = ("train.", "backend.", "tracker.", "publisher.")
    if trusted and not given.get("rewards"):
        keys += ["rewards", "judge", "judge_url"]
    else:
        prefixes += ("reward.", "judge.", "sandbox")
    inherited |= {key: recorded[key] for key in keys if key in recorded}
    options = {k: v for k, v in recorded.get("options", {}).items() if not k.startswith(prefixes)}
    settings: dict[str, Any] = inherited | dict(given) | {"options": options | given.get("options", {})}
    if split := adapter_split(find_adapter(source), record, settings):
        settings.setdefault("earlier_split", split)
    return settings
