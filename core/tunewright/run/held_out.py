"""Saving a run's split, and finding the earlier run whose held-out rows must stay held out."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import get_args

from tunewright.adapters.store import find_adapter, read_adapter_record
from tunewright.base.earlier_split import EarlierSplit, row_keys
from tunewright.base.episodes import Split
from tunewright.base.errors import InputError
from tunewright.base.settings import Settings
from tunewright.host.job import Job
from tunewright.records.run import RUN_FILE, RunRecord
from tunewright.records.split import SPLIT_FILE, SplitRecord, adapter_split, read_split, splits_alike


def save_split(job: Job, folder: Path) -> None:
    """Record which side each row of the user's data is on."""
    if not job.settings.data or (folder / SPLIT_FILE).exists():
        return
    record = SplitRecord()
    for side in get_args(Split):
        with suppress(InputError):  # a side may be empty
            setattr(record, side, row_keys(job.examples(side)))
    record.write(folder / SPLIT_FILE)


def split_to_extend(settings: Settings, out: Path) -> EarlierSplit | None:
    """The split that a new run keeps to, if there is one.

    It is that of the adapter that the run starts from, or else of the newest run nearby that learned from the
    same file with the same split settings.
    """
    found = settings.earlier_split
    if found is None and settings.data:
        data = settings.locate(settings.data)
        for folder, record in _runs_near(out, Path(data)):
            learned = any(stage.adapter or stage.system_prompt is not None for stage in record.stages)
            if learned and record.config.data == data and (found := _split_of(folder, record, settings)):
                return replace(found, grows=True, learned=False)
    return found and replace(found, grows=True)


def _runs_near(out: Path, data: Path) -> list[tuple[Path, RunRecord]]:
    """Newest first: the runs beside `out`, beside the data, and in a `runs` folder there or here."""
    places = {out.resolve().parent, Path("runs").resolve()}
    places |= {data.parent, data.parent / "runs"} if data.is_absolute() else set()
    runs = []
    for folder in (file.parent for place in places for file in place.glob(f"*/{RUN_FILE}")):
        with suppress(InputError, OSError):  # it may be another program's
            runs += [(folder, record)] if (record := RunRecord.find(folder)) else []
    return sorted(runs, key=lambda run: (run[1].started, run[0]), reverse=True)


def _split_of(folder: Path, record: RunRecord, settings: Settings) -> EarlierSplit | None:
    if splits_alike(record.config.model_dump(), asked := settings.model_dump()):
        with suppress(InputError, OSError):
            return read_split(folder) or adapter_split(
                find_adapter(folder), read_adapter_record(folder), asked
            )
    return None
