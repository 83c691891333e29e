"""Who may write to a run folder, and whether a run may go on in it."""

import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from tunewright.base.errors import InputError
from tunewright.base.files import locked
from tunewright.records.run import RUN_FILE, RunRecord

LOCK = ".lock"
GIVEN = "from-python"  # the tables and functions that a program passed, which are saved before the run starts
# What changes how a run is computed or watched, and not what comes of it.
FREE_TO_CHANGE = (
    *("backend", "trackers", "judge_url", "options.backend.*", "options.tracker.*", "options.train.*"),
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
        p for p in folder.glob("*") if p.name not in (LOCK, GIVEN) and not p.name.startswith(f".{RUN_FILE}")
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
