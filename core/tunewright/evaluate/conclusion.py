"""The one conclusion of an evaluation: its last model against the strongest rival."""

from collections.abc import Mapping
from typing import Any, Literal

from tunewright.base.errors import InputError, RunError, suggest

Result = Mapping[str, Any]  # what eval.json holds


def sign_of(result: Result) -> int:
    """What a difference in the headline metric is multiplied by, to make it a gain."""
    return -1 if result.get("lower_is_better") else 1


def rival_comparisons(result: Result, candidate: str) -> dict[str, Mapping[str, Any]]:
    """The candidate's comparisons with the models that are its rivals and with each baseline, by name."""
    rivals = {
        result["models"][0]["name"],
        *(model["name"] for model in result["models"] if model.get("rival")),
    }
    listed = [c for c in result["comparisons"] if c["baseline"] in rivals] + result["baseline_comparisons"]
    return {c["baseline"]: c for c in listed if c["candidate"] == candidate}


def conclude(result: Result) -> dict[str, Any]:
    """`better` means better than every rival, none of which failed. `worse` means worse than one of them.

    Since each comparison must pass on its own, more rivals cannot raise the chance of a wrong `better`.
    """
    candidate, sign = result["models"][-1]["name"], sign_of(result)
    against = rival_comparisons(result, candidate)
    if not (compared := [c for c in against.values() if c["delta"] is not None]):
        return {"candidate": candidate, "rival": None, "verdict": "unclear", "delta": None, "ci95": None}
    ahead = [c for c in compared if c["verdict"] == "worse"]
    strongest = min(ahead or compared, key=lambda c: (round(sign * c["delta"], 9), -c["p_adjusted"]))
    beats_all = all(c["verdict"] == "better" for c in against.values()) and not result.get("failed_rivals")
    verdict = "better" if beats_all else "worse" if ahead else "unclear"
    figures = {"delta": strongest["delta"], "ci95": strongest["ci95"]}
    return {"candidate": candidate, "rival": strongest["baseline"], "verdict": verdict, **figures}


def conclusion_of(result: Result) -> Mapping[str, Any]:
    """The stored conclusion or, for an evaluation from before there was one, what its comparisons give."""
    return result.get("conclusion") or conclude(result)


def check_requirement(
    result: Result, require: Literal["better", "not-worse"], margin: float = 0.02, against: str | None = None
) -> None:
    """Raise RunError unless the last model meets the requirement against every rival, or just `against`.

    `not-worse` holds when the model is better, or the whole 95% interval of its gain is above minus `margin`.
    """
    found, sign = conclusion_of(result), sign_of(result)
    candidate, failed = found["candidate"], result.get("failed_rivals", {})
    compared = rival_comparisons(result, candidate)
    if against is not None:
        compared |= {c["baseline"]: c for c in result["comparisons"] if c["candidate"] == candidate}
        if against not in compared and against not in failed:
            hint = suggest(against, compared)
            raise InputError(f"--against: no model or rival is called '{against}'. {hint}")

    def problem(rival: str) -> str | None:
        if result.get("withheld"):
            return f"no verdict holds, as {result['withheld'][0]}"
        if rival not in compared:
            return "it did not run" if rival in failed else "there is no rival"
        if (verdict := compared[rival]["verdict"]) == "better":
            return None
        if require == "better":
            return f"the verdict is {verdict}"
        if not compared[rival]["ci95"]:
            return "there is no interval"
        low = min(sign * end for end in compared[rival]["ci95"])
        return None if low > -margin else f"it may be behind by {-low:.3f}, and the margin is {margin:g}"

    for rival in [against] if against else [found["rival"], *compared, *failed]:
        if cause := problem(rival):
            named = f" against '{rival}'" if rival else ""
            raise RunError(f"'{candidate}' does not meet --require {require}{named}: {cause}.")


def check_bar(result: Result, at_least: float | None = None, at_most: float | None = None) -> None:
    """Raise RunError unless the last model's headline clears the bar. Ungraded episodes count as failures."""
    model, metric, sign = result["models"][-1], result["metric"], sign_of(result)
    flag, bar, other = ("--at-least", at_least, at_most) if sign > 0 else ("--at-most", at_most, at_least)
    if other is not None:
        raise InputError(
            f"A {'higher' if sign > 0 else 'lower'} {metric} is better. Set its bar with {flag}."
        )
    if bar is None:
        return
    value = model.get("worst_case", model["metrics"].get(metric))
    if result.get("withheld"):
        cause = f"no verdict holds, as {result['withheld'][0]}"
    elif value is None:
        cause = f"it has no {metric}"
    elif sign * round(value - bar, 9) >= 0:
        return
    else:
        cause = f"its {metric} is {value:.4g}" + " with ungraded episodes as failures" * bool(model["errors"])
    raise RunError(f"'{model['name']}' does not meet {flag} {bar:g}: {cause}.")
