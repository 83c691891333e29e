"""Run folders: who may write to one, whether a run may go on in it, and whose split a new one keeps."""

import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, get_args

from tunewright.adapters.store import find_adapter, read_adapter_record
from tunewright.base.earlier_split import EarlierSplit, row_keys
from tunewright.base.episodes import Split
from tunewright.base.errors import InputError
from tunewright.base.files import locked
from tunewright.base.settings import Settings
from tunewright.host.job import Job
from tunewright.records.run import RUN_FILE, RunRecord
from tunewright.records.split import SPLIT_FILE, SplitRecord, adapter_split, read_split, splits_alike

LOCK = ".lock"
GIVEN = "from-python"  # the tables and functions that a program passed, which are saved before the run starts
DISTILLED = "distill"  # the answers of a teacher, which are collected before the run starts too
# What changes how a run is computed or watched, and not what comes of it.
FREE_TO_CHANGE = (
    *(
        "student",
        "backend",
        "trackers",
        "judge_url",
        "options.backend.*",
        "options.tracker.*",
        "options.train.*",
    ),
    *("options.publisher.replace", "*.cache"),
    *("*.token_budget", "*.checkpoint_every", "*.keep_checkpoints", "*.concurrency", "*.max_ungraded"),
    *(f"options.judge.{key}" for key in ("timeout", "retries", "backoff", "max_wait", "max_calls", "cache")),
)


def earlier_run(folder: Path, resume: bool) -> RunRecord | None:
    """The record of the run to go on with. A folder that holds anything else is refused."""
    record = RunRecord.find(folder)
    if record and not resume:
        remedy = "Pick" if record.status == "done" else "Add --resume to finish it, or pick"
        raise InputError(f"{folder} holds a run, which is never overwritten. {remedy} another --out.")
    others = [
        p
        for p in folder.glob("*")
        if p.name not in (LOCK, GIVEN, DISTILLED) and not p.name.startswith(f".{RUN_FILE}")
    ]
    if not record and (others or folder.is_file()):
        raise InputError(f"{folder} is not empty, and is never overwritten. Pick another --out.")
    return record


@contextmanager
def overwriting(folder: Path, asked: bool, resume: bool) -> Iterator[None]:
    """If `asked`, make way for a new run. The old one comes back if the new one fails before it starts."""
    if asked and resume:
        raise InputError("A run is either resumed or overwritten. Ask for one of the two.")
    folder = folder.resolve()
    if not (asked and (folder / RUN_FILE).is_file()):
        yield
        return
    if Path.cwd().is_relative_to(folder):
        raise InputError(f"{folder} is the working directory, so it is not overwritten. Leave it first.")
    old = Path(tempfile.mkdtemp(prefix=f".{folder.name}.old-", dir=folder.parent))
    try:
        with locked(folder, folder / LOCK):
            folder.rename(old / folder.name)
        yield
    finally:
        if (old / folder.name).exists() and not (folder / RUN_FILE).exists():
            shutil.rmtree(folder, ignore_errors=True)
            (old / folder.name).rename(folder)
        shutil.rmtree(old)


def check_same_run(folder: Path, earlier: RunRecord, asked: RunRecord) -> None:
    """Refuse to resume a run with other settings, options or files than it began with."""
    earlier, asked = (RunRecord.model_validate(record.to_json()) for record in (earlier, asked))  # as stored
    before, now = _facts(earlier), _facts(asked)
    for stage in earlier.stages:
        if same := next((each for each in asked.stages if each.name == stage.name), None):
            given = stage.pinned | stage.given
            # What was given in the same way is the same, whatever the stage has chosen since.
            for key in {*given, *same.given}:
                if given.get(key) != same.given.get(key):
                    fact = f"{stage.name}.{key}"
                    before[fact] = (earlier.config.stage(stage.name).options | stage.pinned).get(key)
                    now[fact] = asked.config.stage(stage.name).options.get(key)
    changes = [
        f"{key} was {_shown(before.get(key))} and is now {_shown(now.get(key))}"
        for key in sorted(before | now)
        if before.get(key) != now.get(key) and not any(fnmatch(key, free) for free in FREE_TO_CHANGE)
    ]
    hashes = [record.data_hashes | record.adapter_hashes for record in (earlier, asked)]
    changes += [f"{path} has changed" for path, old in hashes[0].items() if hashes[1].get(path, old) != old]
    if not changes:
        changes = [f"{path} has been added or removed" for path in hashes[0].keys() ^ hashes[1].keys()]
    if changes:
        raise InputError(
            f"The run in {folder} cannot go on, as it would not be the same run: {'; '.join(changes)}. "
            "Change that back, or start a new run with another --out."
        )


def _facts(record: RunRecord) -> dict[str, Any]:
    facts = record.config.model_dump(mode="json", exclude={"stages"}) | record.pinned
    options = record.config.options | facts.pop("options")
    return facts | {
        **{f"options.{key}": value for key, value in options.items()},
        **{f"{stage.name}.kind": stage.kind for stage in record.stages},
        "the list of stages": [stage.name for stage in record.stages],
        "the base model's revision": record.base_revision or record.base_fingerprint,
        "the base model's quantisation": record.backend.get("quantization"),
        "the backend": record.backend_family,
    }


def _shown(value: Any) -> str:
    text = "not set" if value is None else json.dumps(value, ensure_ascii=False)
    return text if len(text) < 200 else f"{text[:200]}..."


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
            split = _split_of(folder, record, settings) if learned and record.config.data == data else None
            if split and set(split.sides.values()) != {"train"}:  # a run on few rows holds none out
                return replace(split, grows=True, learned=False)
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
