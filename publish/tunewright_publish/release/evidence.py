"""An evaluation counts as evidence only for the very weights that it measured."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tunewright import InputError
from tunewright.adapters.adapter import Adapter
from tunewright.adapters.store import find_adapter
from tunewright.base.errors import check_format
from tunewright.base.moves import enclosing_run
from tunewright.evaluate import conclusion_of
from tunewright.records.run import RunRecord, kept_evaluations

FORMAT_VERSION = 1
FLAWS = {
    "none": "it has not been evaluated against its base model",
    "stale": "the evaluation at hand measured other weights",
    "rival": "the evaluation at hand concludes about another model",
    "seen": "it was evaluated on rows that it was trained on",
    "unfair": "its comparison was not fair, and has no verdict",
    "worse": "it scored worse than its base model or a rival",
}
# Only what is listed here leaves the machine. The rest can hold paths, rows and error texts.
RESULT_KEYS = (
    *("format_version", "task", "metric", "base_model", "split", "seed", "samples", "sampling"),
    *("comparisons", "baselines", "baseline_comparisons", "conclusion", "example_metric", "rival_rows"),
    *("left_out", "lower_is_better", "agreement", "shape", "item_name", "folds", "is_partial"),
)
MODEL_KEYS = (
    *("name", "n", "graded", "metrics", "ci95", "episodes", "ungraded_rate", "truncated_rate"),
    *("adapter_hash", "trained_on", "same_as_base", "unconstrained", "rival", "learned", "worst_case"),
)
MARGIN = 0.05  # by which a score may fall unremarked. Rounding alone turns a few close calls.
FEWEST_ROWS_OF_A_FIELD = 5  # a rarer key may be a row's text, and no name of a field


@dataclass(frozen=True)
class Evidence:
    status: str  # the conclusion's verdict, or another key of FLAWS
    folder: Path | None = None
    result: dict[str, Any] = field(default_factory=dict)  # eval.json, as far as it may be published
    entry: dict[str, Any] = field(default_factory=dict)  # the adapter's own, among its models
    comparison: dict[str, Any] = field(default_factory=dict)  # of the adapter with the base model

    @property
    def flaw(self) -> str | None:
        return FLAWS.get(self.status)

    @property
    def stock_scores(self) -> dict[str, float]:
        """The metrics without the constraint, as other libraries run it. An ungraded reply is wrong."""
        entry = self.entry.get("unconstrained", self.entry)
        worst = entry.get("worst_case") if "unconstrained" in self.entry else None
        return dict(entry.get("metrics", {})) | ({} if worst is None else {self.result["metric"]: worst})

    @property
    def without_constraint(self) -> str | None:
        """A sentence on its score without the constraint, if that is clearly worse."""
        if "unconstrained" not in self.entry:
            return None
        metric = self.result["metric"]
        free, held = self.stock_scores.get(metric), self.entry["metrics"][metric]
        if (
            free is not None
            and (free - held if self.result.get("lower_is_better") else held - free) <= MARGIN
        ):
            return None
        scored = "cannot be scored" if free is None else f"has {metric} {free:.3f}"
        return (
            f"Without its constraint, as in PEFT, vLLM or mlx-lm, it {scored}. Under it, it has {held:.3f}."
        )

    @property
    def data(self) -> str | None:
        """The file or Hub dataset that the evaluation read, where its run.json names one."""
        record = RunRecord.find(self.folder) if self.folder else None
        return record.config.test_data or record.config.data if record else None

    @property
    def remedy(self) -> str:
        if self.status == "worse":
            return "Train a better one"
        return "Run `tunewright eval --adapter RUN`, or pass an evaluation's folder as --evidence"


def run_folder(source: str) -> Path:
    """The run that made an adapter, or else the adapter's own folder."""
    return enclosing_run(folder := find_adapter(source).absolute()) or folder


def find_evidence(adapter: Adapter, source: str, given: Path | None, include_values: bool) -> Evidence:
    """What the `given` evaluation says, or else the fullest and newest one of these weights in their run."""
    if given is None:
        found = [_evidence(adapter, path, include_values) for path in kept_evaluations(run_folder(source))]
        return min(found, key=_weakness, default=Evidence("none"))
    if not (path := given if given.is_file() else given / "eval.json").is_file():
        raise InputError(f"There is no evaluation at {given}. Give a folder that `eval --out` wrote.")
    return _evidence(adapter, path, include_values)


def _weakness(evidence: Evidence) -> tuple[bool, ...]:
    """One with fewer rows or rivals, or on validation rows, replaces a full test only to refute it."""
    result = {} if evidence.status == "worse" else evidence.result
    is_no_test = result.get("split") in ("train", "validation")
    return evidence.status in ("none", "stale", "rival"), is_no_test, bool(result.get("is_partial"))


def _evidence(adapter: Adapter, path: Path, include_values: bool) -> Evidence:
    try:
        return _read(json.loads(path.read_bytes()), adapter.digest(), path, include_values)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        cause = f"{type(error).__name__}: {error}"
        raise InputError(f"{path} is not an evaluation ({cause}). Evaluate the adapter again.") from error


def _read(result: dict[str, Any], digest: str, path: Path, include_values: bool) -> Evidence:
    check_format(result, FORMAT_VERSION, path)
    base, last = result["models"][0], result["models"][-1]
    if last.get("adapter_hash") != digest:
        # Only the last model meets every rival.
        compared = any(model.get("adapter_hash") == digest for model in result["models"])
        return Evidence("rival" if compared else "stale")
    pair = (base["name"], last["name"])
    comparison = next((c for c in result["comparisons"] if (c["baseline"], c["candidate"]) == pair), None)
    if not (comparison and comparison["pairs"]):
        return Evidence("none")
    if last.get("trained_on"):
        return Evidence("seen")
    kept = {key: result[key] for key in RESULT_KEYS if key in result}
    kept["sampling"] = {key: value for key, value in kept.get("sampling", {}).items() if key != "constraint"}
    kept["failed_rivals"] = dict.fromkeys(result.get("failed_rivals", ()), "It did not run")
    if result.get("withheld"):
        kept["withheld"] = ["The comparison was not fair"]
    for group in ("models", "baselines"):
        kept[group] = [_public_entry(entry, include_values) for entry in result[group]]
    entry = kept["models"][-1]
    entry["system_prompt"] = last.get("system_prompt")  # another model's may quote rows as examples
    status = "worse" if comparison["verdict"] == "worse" else conclusion_of(result)["verdict"]
    return Evidence("unfair" if "withheld" in kept else status, path.parent, kept, entry, comparison)


def _public_entry(entry: dict[str, Any], include_values: bool) -> dict[str, Any]:
    """A model's or a rival's results. Slices are named after values in the rows."""
    kept = {key: entry[key] for key in (*MODEL_KEYS, *["slices"] * include_values) if key in entry}
    fields = entry.get("fields", {}).items()
    return kept | {"fields": {name: row for name, row in fields if row["n"] >= FEWEST_ROWS_OF_A_FIELD}}
