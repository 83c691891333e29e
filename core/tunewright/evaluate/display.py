"""An evaluation in words and tables of text, for the terminal and the report alike."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tunewright.base.progress import duration

Result = Mapping[str, Any]  # what eval.json holds

NONE = "-"
# With more labels than this, recall is left to eval.json, and the report lists the commonest mistakes.
MOST_LABELS = 12


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    title: str = ""


def number(value: float | None, signed: bool = False) -> str:
    if value is None:
        return NONE
    return f"{value:{'+' * signed}z,.{3 if abs(value) < 100 else 1}f}"


def interval(ends: Sequence[float] | None, signed: bool = False) -> str:
    return " to ".join(number(end, signed) for end in ends) if ends else NONE


def p_value(value: float) -> str:
    return "<0.001" if value < 0.001 else f"{value:.3f}"


def score(result: Result, entry: Mapping[str, Any]) -> float | None:
    """The headline metric of a model, a baseline or a slice."""
    value: float | None = entry.get("metrics", {}).get(result["metric"])
    return value


def subject(result: Result) -> str:
    count, samples = result["models"][0]["n"], result.get("samples", 1)
    examples = f"{count:,} {result.get('split', 'test')} example{'s' * (count != 1)}"
    each = f", {samples} samples each" if samples > 1 else ""
    return f"{result['task']}: {result['metric']} on {examples}{each}"


def main_comparison(result: Result) -> Mapping[str, Any] | None:
    """The last model against the first."""
    ends = (result["models"][0]["name"], result["models"][-1]["name"])
    return next((c for c in result["comparisons"] if (c["baseline"], c["candidate"]) == ends), None)


def conclusion(result: Result) -> str:
    first, last = result["models"][0], result["models"][-1]
    scored = f"{result['metric']} {number(score(result, last))}"
    comparison = main_comparison(result)
    if comparison is None:
        return f"{last['name']} has {scored}."
    relation = {"better": "is better than", "worse": "is worse than", "unclear": "cannot be told apart from"}
    return (
        f"{last['name']} {relation[comparison['verdict']]} {first['name']}: "
        f"{scored} against {number(score(result, first))}."
    )


def cautions(result: Result) -> list[str]:
    """Reasons to distrust the figures."""
    notes = []
    for model in result["models"]:
        name = model["name"]
        if model.get("trained_on"):
            notes.append(
                f"{name} was trained on {model['trained_on']} of these examples: its score is too high."
            )
        if model.get("same_as_base"):
            notes.append(f"{name} answered exactly as the base model did.")
        if model.get("errors"):
            cause = next(iter(model["errors"]))
            notes.append(
                f"{model['ungraded_rate']:.1%} of the episodes of {name} are ungraded, mostly: {cause}"
            )
    main = main_comparison(result)
    if main and main.get("clusters", main["pairs"]) <= main["pairs"] / 2:
        notes.append(f"The {main['pairs']} examples pose only {main['clusters']} distinct problems.")
    return notes


def metrics_table(result: Result) -> Table:
    models, metric = result["models"], result["metric"]
    names = list(dict.fromkeys(name for model in models for name in model["metrics"] if name != metric))
    if any(len(model["confusion"]) > MOST_LABELS for model in models):
        names = [name for name in names if not name.startswith("recall_")]
    rows = [[name, *(number(model["metrics"].get(name)) for model in models)] for name in [metric, *names]]
    for rate in ("truncated_rate", "ungraded_rate"):
        if any(model[rate] for model in models):
            rows.append([rate.removesuffix("_rate"), *(number(model[rate]) for model in models)])
    rows.append(["graded", *(f"{model['graded']}/{model['n']}" for model in models)])
    return Table(["Metric", *(model["name"] for model in models)], rows)


def comparisons_table(result: Result, agreement: bool = False) -> Table:
    counts = {"Gained": "only_candidate", "Lost": "only_baseline"}
    counts |= {"Both": "both", "Neither": "neither", "Pairs": "pairs"} if agreement else {}
    rows = [
        [
            f"{c['candidate']} vs {c['baseline']}",
            number(c["delta"], signed=True),
            interval(c["ci95"], signed=True),
            *(str(c[key]) for key in counts.values()),
            p_value(c["p_adjusted"]),
            c["verdict"],
        ]
        for c in [*result["comparisons"], *result["baseline_comparisons"]]
    ]
    return Table(["Comparison", "Change", "95% interval", *counts, "p", "Verdict"], rows)


def slice_tables(result: Result) -> list[Table]:
    """Every model and baseline, one table for each way of slicing and each metric that is shown by slice."""
    entries = [*result["baselines"], *result["models"]]
    metrics = [result["metric"], *result.get("slice_metrics", ())]

    def table(metric: str, dimension: str, parts: Mapping[str, Any]) -> Table:
        def cell(entry: Mapping[str, Any], value: str) -> str:
            return number(entry["slices"].get(dimension, {}).get(value, {}).get("metrics", {}).get(metric))

        title = f"{metric} by {dimension.lower()}"
        corner = title if len(metrics) > 1 else dimension.capitalize()  # the terminal shows no title
        rows = [[v, str(part["n"]), *(cell(e, v) for e in entries)] for v, part in parts.items()]
        return Table([corner, "n", *(entry["name"] for entry in entries)], rows, title)

    return [table(m, *slicing) for slicing in result["models"][0]["slices"].items() for m in metrics]


def stages_table(record: Mapping[str, Any]) -> Table:
    """The stages of run.json."""
    rows = [
        [stage["name"], str(stage.get("steps", NONE)), duration(stage["seconds"]), stage["status"]]
        for stage in record["stages"]
    ]
    return Table(["Stage", "Steps", "Time", "Status"], rows)
