"""A split's record, `split.json`: which rows went where. It is saved with a run and its adapters."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, get_args

from tunewright.base.earlier_split import TEST_SHARE, VALIDATION_SHARE, EarlierSplit
from tunewright.base.episodes import Split
from tunewright.base.moves import enclosing_run
from tunewright.records import migrate
from tunewright.records.adapter import AdapterRecord
from tunewright.records.record import Record

SPLIT_FILE = "split.json"
SHARES = {"test_share": TEST_SHARE, "validation_share": VALIDATION_SHARE}


class SplitRecord(Record):
    """The `row_key` of each row, by its side. The keys are hashes, so the record holds none of the text."""

    remedy: ClassVar[str] = "Restore it, or delete it to split anew."

    train: list[str] = []
    validation: list[str] = []
    test: list[str] = []


def read_split(folder: Path) -> EarlierSplit | None:
    """The split that is recorded in a run's or an adapter's folder, if there is one."""
    if not (folder / SPLIT_FILE).is_file():
        return None
    record = SplitRecord.read(folder / SPLIT_FILE)
    # `train` comes last, so that a prompt on two sides counts as trained on.
    sides = {key: side for side in reversed(get_args(Split)) for key in getattr(record, side)}
    return EarlierSplit(str(folder), sides)


def adapter_split(folder: Path, record: AdapterRecord, settings: Mapping[str, Any]) -> EarlierSplit | None:
    """The split that the adapter in `folder` was trained under, unless `settings` ask for another."""
    if not (record.settings.get("data") and splits_alike(record.settings, settings)):
        return None
    run = enclosing_run(folder) or folder
    return read_split(run) or read_split(folder) or migrate.split(folder, run, record.data_hashes)


def splits_alike(recorded: Mapping[str, Any], asked: Mapping[str, Any]) -> bool:
    """Whether two sets of settings have the same split seed and shares."""

    def terms(settings: Mapping[str, Any]) -> list[float]:
        shares = (settings.get("options", {}).get(key, usual) for key, usual in SHARES.items())
        return [float(number) for number in (settings.get("split_seed", 0), *shares)]

    try:
        return terms(recorded) == terms(asked)
    except (TypeError, ValueError):  # the task refuses such a share, with a better message
        return False
