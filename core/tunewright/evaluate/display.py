"""An evaluation in words and tables of text, for the terminal and the report alike."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tunewright.base.terminal import duration
from tunewright.evaluate.conclusion import Result as Result
from tunewright.evaluate.conclusion import conclusion_of, rival_comparisons, sign_of
from tunewright.records.adapter import Calibration

FEWEST_TO_DECIDE = 30
WIDEST_USEFUL_INTERVAL = 0.1
NONE = "-"
# With more labels than this, recall is left to eval.json, and the report lists the commonest mistakes.
MOST_LABELS = 12
LEFT_OUT = {
    "trained_on": "a compared adapter was trained on them, or on rows related to them",
    "chose_checkpoint": "they chose a compared adapter's checkpoint or prompt",
}
CALIBRATION_ASSUMPTIONS = (
    "The bound assumes that new inputs are drawn like the calibration rows, and that those rows' labels are "
    "right. It holds for greedy replies under the adapter's own prompt and constraint, and for the accepted "
    "answers as a whole, not for each label. If the inputs drift, calibrate again."
)
"""What the guarantee of a threshold rests on."""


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


def metric_name(result: Result, quote: Callable[[str], str] = str) -> str:
    """What the headline measures. Where a model decided what is right, that is agreement with that model."""
    metric, agreement = quote(result["metric"]), result.get("agreement")
    if result["metric"] == "f1" and result.get("shape"):
        metric = "word overlap"
    if not agreement:
        return metric
    named = f"agreement with {quote(agreement['with'])}"
    if agreement["rows"] < result["models"][0]["n"]:
        return f"{metric} (in part {named})"
    return named if result["metric"] in ("accuracy", "reward") else f"{named} ({metric})"


def subject(result: Result) -> str:
    count, samples = result["models"][0]["n"], result.get("samples", 1)
    examples = f"{count:,} {result.get('split', 'test')} example{'s' * (count != 1)}"
    each = f", {samples} samples each" if samples > 1 else ""
    return f"{result['task']}: {metric_name(result)} on {examples}{each}"


def main_comparison(result: Result) -> Mapping[str, Any] | None:
    """The last model against the first."""
    ends = (result["models"][0]["name"], result["models"][-1]["name"])
    return next((c for c in result["comparisons"] if (c["baseline"], c["candidate"]) == ends), None)


def conclusion_sentence(result: Result, subject: str | None = None, quote: Callable[[str], str] = str) -> str:
    """The conclusion in one sentence. `subject` replaces the candidate's name, and `quote` marks names."""
    found = conclusion_of(result)
    scores = {
        entry["name"]: number(score(result, entry)) for entry in [*result["baselines"], *result["models"]]
    }
    name, rival = subject or quote(found["candidate"]), found["rival"]
    scored = f"{metric_name(result, quote)} {scores[found['candidate']]}"
    if rival is None:
        return f"{name} has {scored}."
    against = rival_comparisons(result, found["candidate"])
    scored += f" against {scores[rival]}"
    if result.get("withheld"):
        return f"{name} has {scored} for {quote(rival)}, but the comparison is unfair and has no verdict."
    if found["verdict"] == "unclear" and against[rival]["verdict"] == "better":
        failed = " and ".join(map(quote, result.get("failed_rivals", ())))
        close = " and ".join(quote(other) for other, c in against.items() if c["verdict"] != "better")
        doubt = f"{failed} did not run" if failed else f"it cannot be told apart from {close}"
        return f"{name} beats {quote(rival)} ({scored}), but the verdict is unclear: {doubt}."
    relation = {"better": "is better than", "worse": "is worse than", "unclear": "cannot be told apart from"}
    strongest = ", its strongest rival" if len(against) > 1 else ""
    return f"{name} {relation[found['verdict']]} {quote(rival)}{strongest}: {scored}."


def advice(result: Result) -> str | None:
    """What to try when a rival is ahead."""
    found = conclusion_of(result)
    if found["delta"] is None or sign_of(result) * found["delta"] >= 0 or len(result["models"]) == 1:
        return None
    rival, base = found["rival"], result["models"][0]["name"]
    if rival in (base, "prompted"):
        use = "a prompt may be all that this job needs"
    elif any(model["name"] == rival for model in result["models"]):
        use = f"keep {rival}"
    elif any(entry["name"] == rival and entry.get("learned") for entry in result["baselines"]):
        use = f"{rival} may be all that this job needs"
    else:
        use = "check that the inputs hold what decides the answer"
    return (
        f"{rival} is ahead. Train for longer (--epochs), on more rows or on a larger --model, "
        f"and look at the errors in the report. If that does not help, {use}."
    )


def cautions(result: Result) -> list[str]:
    """Reasons to distrust the figures."""
    notes = [f"No verdict holds, as {reason}." for reason in result.get("withheld", ())]
    if folds := result.get("folds"):
        notes.append(
            f"These figures come from cross-validation: {folds} trainings, each without the rows that it "
            "answered. The adapter learned from all rows, and is untested until you give --data new ones."
        )
    for reason, count in result.get("left_out", {}).items():
        notes.append(f"{count:,} rows are left out: {LEFT_OUT[reason]}.")
    if agreement := result.get("agreement"):
        role = "trained the adapter and grades" if agreement["judge"] else "labelled"
        notes.append(
            f"{agreement['with']} {role} {agreement['rows']:,} of these examples. "
            "Where it errs, the same error counts as right."
        )
        if unfit := agreement.get("unfit"):
            notes.append(f"Its answers to {unfit:,} further examples fit no shape, and are left out here.")
    for model in result["models"]:
        name = model["name"]
        if model.get("same_as_base"):
            notes.append(f"{name} answered exactly as the base model did.")
        if model.get("errors"):
            cause = next(iter(model["errors"]))
            notes.append(
                f"{model['ungraded_rate']:.1%} of the episodes of {name} are ungraded, mostly: {cause}"
            )
    for rival, cause in result.get("failed_rivals", {}).items():
        notes.append(
            f"The rival {rival} did not run, so nothing counts as better. {cause}, or add --rival none."
        )
    if unseen := result.get("unseen_labels"):
        names = ", ".join(map(repr, list(unseen)[:5])) + (", ..." if len(unseen) > 5 else "")
        notes.append(
            f"{sum(unseen.values())} of these examples have a label that training never saw: {names}."
        )
    found, count = conclusion_of(result), result["models"][0]["n"]
    width = found["ci95"][1] - found["ci95"][0] if found["ci95"] else 0
    shares = all(0 <= (score(result, model) or 0) <= 1 for model in result["models"])
    if (
        found["rival"]
        and found["verdict"] == "unclear"
        and not (result.get("withheld") or result.get("failed_rivals"))
        and (count < FEWEST_TO_DECIDE or shares and width > WIDEST_USEFUL_INTERVAL)
    ):
        notes.append(
            f"The test set is too small to decide: with {count} examples, the difference from "
            f"{found['rival']} may be anywhere from {interval(found['ci95'], signed=True)}. "
            "Four times as many would halve that range."
        )
    main = main_comparison(result)
    if main and main.get("clusters", main["pairs"]) <= main["pairs"] / 2:
        notes.append(f"The {main['pairs']} examples form {main['clusters']} groups, and each counts once.")
    return notes


def metrics_table(result: Result) -> Table:
    models, metric = result["models"], result["metric"]
    names = list(dict.fromkeys(name for model in models for name in model["metrics"] if name != metric))
    if any(len(model["confusion"]) > MOST_LABELS for model in models):
        names = [name for name in names if not name.startswith("recall_")]
    rows = [[name, *(number(model["metrics"].get(name)) for model in models)] for name in [metric, *names]]
    rows[0][0] = metric_name(result)
    if any("unconstrained" in model for model in models):
        free = (number(score(result, model.get("unconstrained", {}))) for model in models)
        rows.insert(1, [f"{rows[0][0]}, unconstrained", *free])
    for rate in ("truncated_rate", "ungraded_rate"):
        if any(model[rate] for model in models):
            rows.append([rate.removesuffix("_rate"), *(number(model[rate]) for model in models)])
    rows.append(["graded", *(f"{model['graded']}/{model['n']}" for model in models)])
    return Table(["Metric", *(model["name"] for model in models)], rows)


def rivals_table(result: Result) -> Table:
    rows = [[e["name"], number(score(result, e)), interval(e.get("ci95"))] for e in result["baselines"]]
    return Table(["Rival", metric_name(result), "95% interval"], rows)


def fields_table(result: Result) -> Table:
    """The last model's figures for each field, label, type of entity or function."""
    rows = [
        [name, str(field["n"]), *(number(field[key]) for key in ("precision", "recall", "f1"))]
        for name, field in result["models"][-1].get("fields", {}).items()
    ]
    return Table([result.get("item_name", "field").capitalize(), "n", "Precision", "Recall", "F1"], rows)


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


def calibration_sentence(calibration: Calibration) -> str:
    """What a threshold accepts and what it guarantees, in two sentences."""
    unfit = f", {calibration.out_of_scope:,} of which fit no label" if calibration.out_of_scope else ""
    wrong, were = ("differ from the teacher's", "did") if calibration.teacher else ("are wrong", "were")
    if (tolerance := calibration.shape_options.get("tolerance")) is not None:
        wrong += f" by more than {tolerance:g}"
    return (
        f"The threshold {calibration.threshold:.6g} accepts {calibration.coverage:.1%} of "
        f"{calibration.rows:,} calibration rows{unfit}. With 95% confidence, under "
        f"{calibration.max_error * 100:g}% of accepted answers {wrong} ({calibration.error:.1%} {were} here)."
    )


def coverage_table(curve: Sequence[Sequence[float]], threshold: float | None) -> Table:
    """The error at each tenth of the coverage, and at the chosen threshold."""
    tenths = [min(curve, key=lambda cut: abs(cut[1] - tenth / 10)) for tenth in range(1, 11)]
    rows = [
        [f"{cut[1]:.0%}", f"{cut[2]:.1%}", f"{cut[0]:.6g}", "chosen" if cut[0] == threshold else ""]
        for cut in curve
        if cut in tenths or cut[0] == threshold
    ]
    return Table(["Accepted", "Wrong among them", "Threshold", ""], rows)
