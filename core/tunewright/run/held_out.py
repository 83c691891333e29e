"""A run's record of its split, and finding the earlier run whose held-out rows must stay held out."""

import json
import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

from tunewright.adapters.adapter import Adapter
from tunewright.adapters.store import find_adapter, load_adapter
from tunewright.base.earlier_split import EarlierSplit, row_keys
from tunewright.base.episodes import Split
from tunewright.base.errors import InputError
from tunewright.base.files import write_atomic
from tunewright.base.moves import enclosing_run
from tunewright.base.settings import Settings
from tunewright.data.splits import TEST_SHARE, VALIDATION_SHARE
from tunewright.host.job import Job
from tunewright.run.folder import read_record

log = logging.getLogger(__name__)

SPLIT = "split.json"
FORMAT_VERSION = 1
SHARES = {"test_share": TEST_SHARE, "validation_share": VALIDATION_SHARE}


def save_split(job: Job, folder: Path) -> None:
    """Record which side each row of the user's data is on, as hashes of the rows' prompts."""
    if not job.settings.data or (folder / SPLIT).exists():
        return
    record: dict[str, Any] = {"format_version": FORMAT_VERSION}
    for side in get_args(Split):
        with suppress(InputError):  # a side may be empty
            record[side] = row_keys(job.examples(side))
    write_atomic(folder / SPLIT, json.dumps(record) + "\n")


def read_split(folder: Path) -> EarlierSplit | None:
    """The split that the run in `folder` recorded, if it did."""
    if not (path := folder / SPLIT).is_file():
        return None
    try:
        record = json.loads(path.read_bytes())
        if record["format_version"] != FORMAT_VERSION:
            raise InputError(f"{path} has the format {record['format_version']!r}. Upgrade Tunewright.")
        # `train` comes last, so that a prompt on two sides counts as trained on.
        sides = {key: side for side in reversed(get_args(Split)) for key in record.get(side, ())}
    except (ValueError, LookupError, TypeError) as error:
        raise InputError(f"{path} is damaged ({error}). Restore it, or delete it to split anew.") from error
    return EarlierSplit(str(folder), sides)


def adapter_split(adapter: Adapter, source: str | Path, settings: Mapping[str, Any]) -> EarlierSplit | None:
    """The split that an adapter was trained under, unless `settings` ask for another."""
    recorded = adapter.record.settings
    if not (adapter.trained_rows and recorded.get("data") and _splits_alike(recorded, settings)):
        return None
    if (run := enclosing_run(find_adapter(source))) and (split := read_split(run)):
        return split
    hashes = frozenset(adapter.record.data_hashes.values())
    return EarlierSplit(str(run or source), trained_rows=adapter.trained_rows, data_hashes=hashes)


def split_to_extend(settings: Settings, out: Path) -> EarlierSplit | None:
    """The split that a new run keeps to, if there is one.

    It is that of the adapter that the run starts from, or else of the newest run nearby that learned from the
    same file with the same split settings.
    """
    found = settings.earlier_split
    if found is None and settings.data:
        data = settings.locate(settings.data)
        for folder in _runs_near(out, Path(data)):
            try:
                found = _split_of_run(folder, data, settings.model_dump())
            except (InputError, OSError, LookupError, TypeError) as error:
                log.debug(f"{folder} is passed over: {error}")  # it may be another program's, or unfinished
            if found:
                return replace(found, grows=True, learned=False)
    return found and replace(found, grows=True)


def _runs_near(out: Path, data: Path) -> list[Path]:
    """Newest first: the runs beside `out`, beside the data, and in a `runs` folder there or here."""
    places = {out.resolve().parent, Path("runs").resolve()}
    places |= {data.parent, data.parent / "runs"} if data.is_absolute() else set()
    started = {}
    for record in (record for place in places for record in place.glob("*/run.json")):
        with suppress(OSError, ValueError, AttributeError):
            started[record.parent] = str(json.loads(record.read_bytes()).get("started", ""))
    return sorted(started, key=lambda folder: (started[folder], folder), reverse=True)


def _split_of_run(folder: Path, data: str, settings: Mapping[str, Any]) -> EarlierSplit | None:
    record = read_record(folder)
    if not record or record["config"]["data"] != data or not _splits_alike(record["config"], settings):
        return None
    if not any(stage.get("adapter") or "system_prompt" in stage for stage in record["stages"]):
        return None  # nothing has learned from its rows
    return read_split(folder) or adapter_split(load_adapter(folder), folder, settings)


def _splits_alike(recorded: Mapping[str, Any], asked: Mapping[str, Any]) -> bool:
    def terms(settings: Mapping[str, Any]) -> list[float]:
        shares = (settings.get("options", {}).get(key, usual) for key, usual in SHARES.items())
        return [float(number) for number in (settings.get("split_seed", 0), *shares)]

    try:
        return terms(recorded) == terms(asked)
    except (TypeError, ValueError):  # the task refuses such a share, with a better message
        return False
