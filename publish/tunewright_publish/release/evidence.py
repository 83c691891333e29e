"""An evaluation counts as evidence only for the very weights that it measured."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tunewright import InputError
from tunewright.adapters.adapter import Adapter
from tunewright.adapters.store import find_adapter
from tunewright.records.run import RunRecord

FORMAT_VERSION = 1
FLAWS = {
    "none": "it has not been evaluated against its base model",
    "stale": "the evaluation at hand measured other weights",
    "worse": "it scored worse than its base model",
}
# Only what is listed here leaves the machine. The rest can hold paths, rows and error texts.
RESULT_KEYS = (
    *("format_version", "task", "metric", "base_model", "split", "seed", "samples", "sampling"),
    *("comparisons", "baselines", "baseline_comparisons", "conclusion", "example_metric", "rival_rows"),
)
MODEL_KEYS = (
    *("name", "n", "graded", "metrics", "ci95", "episodes", "ungraded_rate", "truncated_rate", "slices"),
    *("adapter_hash", "trained_on", "same_as_base", "system_prompt", "unconstrained", "fields"),
)


@dataclass(frozen=True)
class Evidence:
    status: str  # a verdict, or "none" or "stale"
    folder: Path | None = None
    result: dict[str, Any] = field(default_factory=dict)  # eval.json, as far as it may be published
    entry: dict[str, Any] = field(default_factory=dict)  # the adapter's own, among its models
    comparison: dict[str, Any] = field(default_factory=dict)  # of the adapter with the base model

    @property
    def flaw(self) -> str | None:
        return FLAWS.get(self.status)

    @property
    def data(self) -> str | None:
        """The file or Hub dataset that the evaluation read, where its run.json names one."""
        record = RunRecord.find(self.folder) if self.folder else None
        return record.config.test_data or record.config.data if record else None

    @property
    def remedy(self) -> str:
        if self.status == "worse":
            return "Train a better one"
        return "Run `tunewright eval --adapter RUN --out DIR` and pass --evidence DIR"


def run_folder(source: str) -> Path:
    """The run that an adapter is the final one of, or a stage's; else the adapter's own folder."""
    folder = find_adapter(source).absolute()
    around = [folder.parent] if folder.name == "adapter" else []
    around += [folder.parents[2]] if folder.parent.parent.name == "stages" else []
    return next((run for run in around if (run / "run.json").is_file()), folder)


def find_evidence(adapter: Adapter, source: str, given: Path | None) -> Evidence:
    path = given if given and given.is_file() else (given or run_folder(source)) / "eval.json"
    if not path.is_file():
        if given:
            raise InputError(f"There is no evaluation at {given}. Give a folder that `eval --out` wrote.")
        return Evidence("none")
    try:
        return _read(json.loads(path.read_bytes()), adapter.digest(), path)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        cause = f"{type(error).__name__}: {error}"
        raise InputError(f"{path} is not an evaluation ({cause}). Evaluate the adapter again.") from error


def _read(result: dict[str, Any], digest: str, path: Path) -> Evidence:
    if result["format_version"] != FORMAT_VERSION:
        raise InputError(f"{path} has the format {result['format_version']}. Upgrade Tunewright.")
    models = [{key: model[key] for key in MODEL_KEYS if key in model} for model in result["models"]]
    measured = [model for model in models if model.get("adapter_hash") == digest]
    if not measured:
        return Evidence("stale")
    pair = (models[0]["name"], measured[-1]["name"])
    for comparison in result["comparisons"]:
        if (comparison["baseline"], comparison["candidate"]) == pair and comparison["pairs"]:
            kept = {key: result[key] for key in RESULT_KEYS if key in result} | {"models": models}
            kept["failed_rivals"] = dict.fromkeys(result.get("failed_rivals", ()), "It did not run")
            return Evidence(comparison["verdict"], path.parent, kept, measured[-1], comparison)
    return Evidence("none")
