"""Version 1 of the records, as the releases c8bfd70 and bfa7fd9 wrote them, read as version 2 in memory.

This is the only module that knows an old default. Records pass through it as plain JSON values.
"""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from tunewright.base.earlier_split import EarlierSplit, row_key
from tunewright.base.episodes import Example, Split
from tunewright.base.related import find_groups

# What a stored run did where it has no value for an option, because the option came later.
SETTINGS: dict[str, Any] = {"constraint": "none", "thinking": "template"}
TASK_OPTIONS: dict[str, dict[str, Any]] = {
    "dataset": {"class_names": False, "strict": False, "layout": "none", "split_column": "none"},
    "euler": {
        "families": [
            *("multiples", "fibonacci", "digit_sums", "primes", "collatz", "square_sums", "divisors"),
            *("coins", "powers", "factorials", "lattice_paths", "coprimes", "palindromes", "polygonals"),
        ],
        "held_out": ["coprimes", "palindromes", "polygonals"],
    },
    "sales": {"wordings": "few"},
    "harbor": {"solved_at": 1e-9},  # any reward above 0
}
STAGE_OPTIONS: dict[str, dict[str, Any]] = {
    "grpo": {"patience": None, "learn_constraint": False, "resample": False}
}
TRAIN_OPTIONS = {"safeguard": False, "too_long": "cut"}  # of every stage that trains
# Version 1 stored the default of each option that a stage was to fit, and named those in two further options.
FITTING, FITTED = ("from_data", "fit_lr"), ("epochs", "batch_size", "rank", "lr")
LONGEST_HELD_OUT_TAIL = 12  # rows; with the usual shares, one file in billions ends on more
UNFITTED = {"epochs": 1, "batch_size": 8, "rank": 16}
RATES = {"sft": 1e-3, "grpo": 1e-4}


def run(values: dict[str, Any]) -> dict[str, Any]:
    """A run's record. Version 1 does not say which values the user gave, so all count but the fitted ones."""
    config = values["config"]
    specs = {spec["name"]: stage(spec) for spec in config["stages"]}
    options = {k: v for k, v in config["options"].items() if k.removeprefix("train.") not in FITTING}
    pinned = _or_old_default(SETTINGS, config) | {"options": task_options(config) | _training_options(config)}
    stages = []
    for entry, stored in zip(values["stages"], config["stages"], strict=True):
        own = {key: value for key, value in specs[entry["name"]].items() if key not in ("kind", "name")}
        kept = (
            STAGE_OPTIONS.get(entry["kind"], {}) | (TRAIN_OPTIONS if "keep_checkpoints" in own else {}) | own
        )
        if entry["kind"] == "sft" and "epochs" in own and not (stored["steps"] or stored["epochs"]):
            kept["epochs"] = 1
        stages.append(entry | {"given": {k: v for k, v in own.items() if v is not None}, "pinned": kept})
    config = config | {"options": options, "stages": list(specs.values())}
    return values | {"config": config, "pinned": pinned, "stages": stages}


def stage(values: dict[str, Any]) -> dict[str, Any]:
    """A stage of a run's or a published recipe, without the values that only stood in for fitted ones."""
    fitted = list(values["from_data"]) if isinstance(values.get("from_data"), list) else []
    if values.get("fit_lr") and values.get("lr") == RATES.get(str(values.get("kind")), values.get("lr")):
        fitted.append("lr")
    # A recipe could also turn the fitting off, and then had these defaults.
    fixed = {"lr": RATES[values["kind"]]} if values.get("fit_lr") is False and values["kind"] in RATES else {}
    if isinstance(values.get("from_data"), list) and not values.get("steps"):
        fixed |= UNFITTED
    return {key: value for key, value in (fixed | values).items() if key not in (*FITTING, *fitted)}


def fitted_options(run: Path, name: str) -> dict[str, Any]:
    """The values that a stage was fitted with. Version 1 has them only in the stage's adapters."""
    for folder in (run / "stages" / name, *run.glob(f"checkpoints/{name}-step-*")):
        with suppress(OSError, ValueError, LookupError, TypeError):
            used = json.loads((folder / "adapter/tunewright.json").read_bytes())["train"]
            return {key: used[key] for key in FITTED}
    return {}


def task_options(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Of stored settings, the values of those options of the task that have an old default."""
    return _or_old_default(TASK_OPTIONS.get(settings.get("task") or "", {}), settings.get("options", {}))


def _training_options(settings: Mapping[str, Any]) -> dict[str, Any]:
    """What a run keeps so that it resumes to the same weights, and a new evaluation of it does not."""
    cap = 2048 if settings["options"].get("reasoning") else 512
    kept: dict[str, Any] = {"tidy_targets": False, "many_labels": False, "reply_cap": cap}
    kept["shape"] = ["json", "label", "answer", "text"]
    return kept if settings.get("task") == "dataset" else {}


def _or_old_default(defaults: Mapping[str, Any], stored: Mapping[str, Any]) -> dict[str, Any]:
    return {key: stored.get(key, value) for key, value in defaults.items()}


def rollout(header: dict[str, Any], stored: Any) -> dict[str, Any]:
    """The header of an unfinished rollout, as the release that wrote the `stored` one would have it."""
    if not _is_first_rollout(stored):
        return header
    old, options = TASK_OPTIONS.get(header["task"], {}), stored["options"] | header["options"]
    options = {k: v for k, v in options.items() if k in (stored if k in old else header)["options"]}
    return {k: v for k, v in header.items() if k in stored or k != "constraint"} | {"options": options}


def rollout_options(stored: Any) -> dict[str, Any]:
    """The task's options under which an unfinished rollout has the examples that it began with."""
    return task_options(stored) if _is_first_rollout(stored) else {}


def _is_first_rollout(header: Any) -> bool:
    return isinstance(header, dict) and "options" in header and "student" not in header


def made_in(run: Path, folders: Sequence[str], relative_to: str) -> bool:
    """Whether a run lies where it began. One of the first release says only where its command ran."""
    if folders:
        return folders == [str(run)]
    return len(Path(relative_to).parts) > 2 and Path(relative_to) in run.parents[:2]


def split(adapter: Path, run: Path, data_hashes: Mapping[str, str]) -> EarlierSplit | None:
    """Of an adapter without a split's record, only the rows that it trained on are known."""
    if not (file := adapter / "trained_rows.txt").is_file():
        return None
    rows = frozenset(file.read_text(errors="replace").split())
    return EarlierSplit(str(run), trained_rows=rows, data_hashes=frozenset(data_hashes.values()))


def sides(
    earlier: EarlierSplit,
    rows: Sequence[Example],
    file_hashes: Iterable[str],
    divide: Callable[[Iterable[list[int]], dict[Split, float]], dict[int, Split]],
    shares: dict[Split, float],
) -> dict[int, Split]:
    """Each row's side in a run that recorded no split, by its place. `divide` splits groups of places."""

    def divided(places: Sequence[int], shares: dict[Split, float]) -> dict[int, Split]:
        groups = find_groups([prompt_only(rows[at]) for at in places]).members
        return divide(([places[at] for at in group] for group in groups), shares)

    trained = {at for at, row in enumerate(rows) if row.fingerprint() in earlier.trained_rows}
    if earlier.trained_rows and not trained:
        return {}
    if not trained or earlier.data_hashes.issuperset(file_hashes):
        return divided(range(len(rows)), shares)
    # If rows were only appended, some start of the file is split just as the run split it.
    for length in range(max(trained) + 1, min(max(trained) + 1 + LONGEST_HELD_OUT_TAIL, len(rows)) + 1):
        found = divided(range(length), shares)
        if all(found[at] == "train" for at in trained):
            return found
    # Otherwise the held-out rows are drawn from those that it was not trained on.
    unseen = [at for at in range(len(rows)) if at not in trained]
    raised = {side: share * len(rows) / max(len(unseen), 1) for side, share in shares.items()}
    return divided(unseen, raised) | dict.fromkeys(trained, "train")


def is_due(has: int, size: int, share: float, seen: int) -> bool:
    """Whether a side got the next group of rows. It seldom got a large one."""
    return has + size / 2 <= share * seen


def prompt_only(example: Example) -> Example:
    """The example as version 1 related it to others: by its very prompt, or its cluster."""
    return Example(example.id, target=row_key(example), cluster=example.cluster)


def adapter(values: dict[str, Any]) -> dict[str, Any]:
    """An adapter's record. What its calibration rows may have held is told from the columns that they had."""
    settings, inputs = values.get("settings", {}), values.get("inputs") or {}
    prompt = settings.get("system_prompt") or values.get("system_prompt")
    chats = inputs.get("conversation") or inputs.get("markup") or not inputs
    free = values.get("constraint", "auto") in ("auto", "none")
    varied = {"system": inputs.get("system"), "tools": free and (chats or inputs["calls"]), "turns": chats}
    values["system_prompt"] = prompt
    values["posed_by_task"] = settings.get("task") not in (None, "dataset")
    if calibration := values.get("calibration"):
        forms = {part: ["usual"] for part, varies in varied.items() if not varies}
        base = {key: values.get(key) for key in ("base_revision", "base_fingerprint")}
        values["calibration"] = calibration | base | {"forms": forms}
    if options := task_options(settings):
        values["settings"] = settings | {"options": settings.get("options", {}) | options}
    values["train"] = {key: value for key, value in values.get("train", {}).items() if key not in FITTING}
    return values
