"""Who may write to a run folder, and whether a run may go on in it."""

import json
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, cast

from pydantic_core import to_jsonable_python

from tunewright.base.errors import InputError
from tunewright.base.files import locked
from tunewright.base.moves import follow_move
from tunewright.base.options import Options
from tunewright.run.record import RunRecord

FORMAT_VERSION = 1
LOCK = ".lock"
GIVEN = "from-python"  # the tables and functions that a program passed, which are saved before the run starts
# What changes how a run is computed or watched, and not what comes of it.
FREE_TO_CHANGE = (
    *("backend", "trackers", "judge_url", "options.backend.*", "options.tracker.*", "options.train.*"),
    *("options.publisher.replace", "*.cache"),
    *("*.token_budget", "*.checkpoint_every", "*.keep_checkpoints", "*.concurrency", "*.max_ungraded"),
    *(f"options.judge.{key}" for key in ("timeout", "retries", "backoff", "max_wait", "max_calls", "cache")),
)


def read_record(folder: Path) -> RunRecord | None:
    """The folder's run.json, if it has one. If the run has been moved, its paths follow it."""
    if not (path := folder / "run.json").is_file():
        return None
    try:
        record = dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} is damaged ({error}). Start a new run with another --out.") from error
    if record.get("format_version") != FORMAT_VERSION:
        raise InputError(f"{path} has the format {record.get('format_version')!r}. Upgrade Tunewright.")
    folders = record.get("folders", [])
    return cast(RunRecord, follow_move(record, folders, folder) | {"folders": folders})


def earlier_run(folder: Path, resume: bool) -> RunRecord | None:
    """The record of the run to go on with. A folder that holds anything else is refused."""
    record = read_record(folder)
    if record and not resume:
        remedy = "Pick" if record["status"] == "done" else "Add --resume to finish it, or pick"
        raise InputError(f"{folder} holds a run, which is never overwritten. {remedy} another --out.")
    others = [
        p for p in folder.glob("*") if p.name not in (LOCK, GIVEN) and not p.name.startswith(".run.json")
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
    if not (asked and (folder / "run.json").is_file()):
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
        if (old / folder.name).exists() and not (folder / "run.json").exists():
            shutil.rmtree(folder, ignore_errors=True)
            (old / folder.name).rename(folder)
        shutil.rmtree(old)


def check_same_run(folder: Path, earlier: Mapping[str, Any], asked: Mapping[str, Any]) -> None:
    before, now = _facts(earlier), _facts(json.loads(json.dumps(asked)))
    changes = [
        f"{key} was {_shown(before.get(key))} and is now {_shown(now.get(key))}"
        for key in before | now
        if before.get(key) != now.get(key) and not any(fnmatch(key, free) for free in FREE_TO_CHANGE)
    ]
    hashes = [record["data_hashes"] | record.get("adapter_hashes", {}) for record in (earlier, asked)]
    changes += [f"{path} has changed" for path, old in hashes[0].items() if hashes[1].get(path, old) != old]
    if not changes:
        changes = [f"{path} has been added or removed" for path in hashes[0].keys() ^ hashes[1].keys()]
    if changes:
        raise InputError(
            f"The run in {folder} cannot go on, as it would not be the same run: {'; '.join(changes)}. "
            "Change that back, or start a new run with another --out."
        )


def _facts(record: Mapping[str, Any]) -> dict[str, Any]:
    config = dict(record["config"])
    stages, options = config.pop("stages"), config.pop("options")
    facts = config | {f"options.{key}": value for key, value in options.items()}
    facts |= {f"{stage['name']}.{key}": value for stage in stages for key, value in stage.items()}
    return facts | {
        "the list of stages": [stage["name"] for stage in stages],
        "the base model's revision": record["base_revision"] or record.get("base_fingerprint"),
        "the base model's quantisation": record["backend"].get("quantization"),
        "the backend": record.get("backend_family"),
    }


def _shown(value: Any) -> str:
    text = "not set" if value is None else json.dumps(value, ensure_ascii=False)
    return text if len(text) < 200 else f"{text[:200]}..."


def with_earlier_defaults(
    model: type[Options], stored: Mapping[str, Any], given: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """A stored run's options with those that came later, and the options with which it is resumed.

    An option that the run lacks means what Tunewright did before it had that option, and a default that has
    changed since stays as the run had it.
    """
    fields = {
        f.alias or name: f for name, f in model.model_fields.items() if not (f.is_required() or f.exclude)
    }
    defaults = {name: field.get_default(call_default_factory=True) for name, field in fields.items()}
    whole = to_jsonable_python(defaults, fallback=str) | dict(model.earlier_defaults) | dict(stored)
    kept = {key: value for key, value in model.earlier_defaults.items() if whole[key] == value}
    return whole, kept | dict(given)
