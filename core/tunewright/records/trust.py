"""Whether this user made an adapter. One from elsewhere must choose no code to run and no address to call."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from tunewright.base.cache import digest
from tunewright.base.errors import InputError
from tunewright.base.files import file_hash
from tunewright.base.moves import enclosing_run
from tunewright.base.secrets import URL, without_secrets
from tunewright.base.user_code import is_in_file
from tunewright.records import migrate
from tunewright.records.adapter import ADAPTER_FILE, AdapterRecord
from tunewright.records.run import RUN_FILE, RunRecord

PARTS_THAT_CALL_OUT = ("judge.", "sandbox", "rival.")
NEVER_INHERITED = ("train.", "backend.", "tracker.", "publisher.")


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


def distrusted(folder: Path, record: AdapterRecord) -> dict[str, Any]:
    """The code, addresses and judges in the record of the adapter in `folder`, unless this user chose them.

    An option's name starts with `-o `.
    """
    unsafe = _unsafe(record.settings)
    return unsafe if unsafe and not _is_own(folder, record) else {}


def _is_own(folder: Path, record: AdapterRecord) -> bool:
    stored = AdapterRecord.read(folder / ADAPTER_FILE)  # with the paths that it had before any move
    with suppress(OSError, RuntimeError):
        moved = {
            Path(path): old for path, old in record.data_hashes.items() if path not in stored.data_hashes
        }
        same_code = all(file_hash(file) == old for file, old in moved.items() if file.suffix == ".py")
        if same_code and _mark(stored.settings, stored.data_hashes).exists():
            return True
    # Earlier releases left no mark. A run of the user's own that lies where it was made counts as well.
    with suppress(InputError):
        if (home := enclosing_run(folder)) and (os.name != "posix" or home.stat().st_uid == os.getuid()):
            run = RunRecord.read(home / RUN_FILE)
            agrees = _unsafe(stored.settings) == _unsafe(run.config.model_dump(mode="json"))
            return agrees and migrate.made_in(home, run.folders, run.relative_to)
    return False


def _unsafe(settings: Mapping[str, Any]) -> dict[str, Any]:
    unsafe = {key: settings[key] for key in ("judge", "judge_url") if settings.get(key)}
    if is_in_file(settings.get("task") or ""):
        unsafe["task"] = settings["task"]
    if (rewards := settings.get("rewards")) and (unsafe or any(".py:" in reward for reward in rewards)):
        unsafe["rewards"] = rewards
    for key, value in settings.get("options", {}).items():
        reaches_out = key.endswith("url") or URL.fullmatch(str(value).strip()) or is_in_file(str(value))
        in_part = key.startswith(PARTS_THAT_CALL_OUT) or (key.startswith("reward.") and "rewards" in unsafe)
        if (reaches_out or in_part) and not key.startswith(NEVER_INHERITED):
            unsafe[f"-o {key}"] = value
    return unsafe
