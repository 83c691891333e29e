"""The one conclusion of an evaluation: its last model against the strongest rival."""

from collections.abc import Mapping
from typing import Any, Literal

from tunewright.base.errors import InputError, RunError, suggest

Result = Mapping[str, Any]  # what eval.json holds


def rival_comparisons(result: Result, candidate: str) -> dict[str, Mapping[str, Any]]:
    """The candidate's comparisons with the base model and with each baseline, by the rival's name."""
    base = result["models"][0]["name"]
    listed = [c for c in result["comparisons"] if c["baseline"] == base] + result["baseline_comparisons"]
    return {c["baseline"]: c for c in listed if c["candidate"] == candidate}


def conclude(result: Result) -> dict[str, Any]:
    """`better` means better than every rival, none of which failed. `worse` means worse than the strongest.

    Since each comparison must pass on its own, more rivals cannot raise the chance of a wrong `better`.
    """
    candidate = result["models"][-1]["name"]
    against = rival_comparisons(result, candidate)
    if not (compared := [c for c in against.values() if c["delta"] is not None]):
        return {"candidate": candidate, "rival": None, "verdict": "unclear", "delta": None, "ci95": None}
    strongest = min(compared, key=lambda c: (round(c["delta"], 9), -c["p_adjusted"]))
    beats_all = all(c["verdict"] == "better" for c in against.values()) and not result.get("failed_rivals")
    verdict = "better" if beats_all else "worse" if strongest["verdict"] == "worse" else "unclear"
    figures = {"delta": strongest["delta"], "ci95": strongest["ci95"]}
    return {"candidate": candidate, "rival": strongest["baseline"], "verdict": verdict, **figures}


def conclusion_of(result: Result) -> Mapping[str, Any]:
    """The stored conclusion or, for an evaluation from before there was one, what its comparisons give."""
    return result.get("conclusion") or conclude(result)


def check_requirement(
    result: Result, require: Literal["better", "not-worse"], margin: float = 0.02, against: str | None = None
) -> None:
    """Raise RunError unless the last model meets the requirement against its strongest rival, or `against`.

    `not-worse` holds when the whole 95% interval of the difference lies above minus `margin`.
    """
    judged = conclusion_of(result)
    candidate, rival = judged["candidate"], against or judged["rival"]
    if against is not None:
        listed = [*result["comparisons"], *result["baseline_comparisons"]]
        known = {c["baseline"]: c for c in listed if c["candidate"] == candidate}
        if against not in known and against not in result.get("failed_rivals", {}):
            raise InputError(f"--against: no model or rival is called '{against}'. {suggest(against, known)}")
        judged = known.get(against, {"verdict": "unknown, as it did not run", "ci95": None})
    if require == "better":
        problem = None if judged["verdict"] == "better" else f"the verdict is {judged['verdict']}"
    elif against is None and result.get("failed_rivals"):
        problem = "a rival did not run"
    elif not judged["ci95"]:
        problem = "there is no interval"
    else:
        low = judged["ci95"][0]
        problem = None if low > -margin else f"it may be behind by {-low:.3f}, and the margin is {margin:g}"
    if problem:
        raise RunError(f"'{candidate}' does not meet --require {require} against '{rival}': {problem}.")
