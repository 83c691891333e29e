"""Whether this user made an adapter. One from elsewhere must choose no code to run and no address to call."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from tunewright.base.cache import digest
from tunewright.base.files import file_hash
from tunewright.base.secrets import URL, without_secrets
from tunewright.base.user_code import is_in_file
from tunewright.records.adapter import AdapterRecord
from tunewright.records.run import RunRecord

PARTS_THAT_CALL_OUT = ("judge.", "sandbox", "rival.", "tracker.", "backend.", "publisher.")


def _mark(settings: Mapping[str, Any], data_hashes: Mapping[str, str]) -> Path:
    """An empty file in the user's home, named after what a training ran and read."""
    state = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state").expanduser()
    return state / "tunewright" / "trained" / digest([_unsafe(without_secrets(settings)), data_hashes])


def mark_as_own(settings: Mapping[str, Any], data_hashes: Mapping[str, str]) -> None:
    """Remember that this user trained with these settings, so that they still count after a move."""
    if _unsafe(settings):
        with suppress(OSError, RuntimeError):  # without a home, the run counts only where it was made
            (mark := _mark(settings, data_hashes)).parent.mkdir(parents=True, exist_ok=True)
            mark.touch()


def is_own(stored: AdapterRecord, moved: AdapterRecord, folder: Path, run: RunRecord | None) -> bool:
    """Whether the code and addresses in a record are this user's choice. `moved` has today's paths.

    They are if the user trained with them, and any code at a new path is as it was then. They also are if
    the record's run, in `folder`, has them too, belongs to the user and lies where it was made.
    """
    with suppress(OSError, RuntimeError):
        code = {Path(p): old for p, old in moved.data_hashes.items() if p not in stored.data_hashes}
        same = all(file_hash(file) == old for file, old in code.items() if file.suffix == ".py")
        if same and _mark(stored.settings, stored.data_hashes).exists():
            return True
    if run is None or (hasattr(os, "getuid") and folder.stat().st_uid != os.getuid()):
        return False
    # A run of the first release says only where its command ran.
    beside = len(Path(run.relative_to).parts) > 2 and Path(run.relative_to) in folder.parents[:2]
    in_place = str(folder) in run.folders[:1] if run.folders else beside
    return in_place and _unsafe(stored.settings) == _unsafe(run.config.model_dump(mode="json"))


def safe_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings without those that name code, an address, or a service that spends the user's keys."""
    unsafe = _unsafe(settings)
    options = {k: v for k, v in settings.get("options", {}).items() if f"-o {k}" not in unsafe}
    return {key: value for key, value in settings.items() if key not in unsafe} | {"options": options}


def _unsafe(settings: Mapping[str, Any]) -> dict[str, Any]:
    unsafe = {key: settings[key] for key in ("judge", "judge_url") if settings.get(key)}
    if is_in_file(settings.get("task") or ""):
        unsafe["task"] = settings["task"]
    if (rewards := settings.get("rewards")) and (unsafe or any(map(is_in_file, rewards))):
        unsafe["rewards"] = rewards
    for key, value in settings.get("options", {}).items():
        reaches_out = key.endswith("url") or URL.fullmatch(str(value).strip()) or is_in_file(str(value))
        if reaches_out or key.startswith(PARTS_THAT_CALL_OUT + ("reward.",) * ("rewards" in unsafe)):
            unsafe[f"-o {key}"] = value
    return unsafe
