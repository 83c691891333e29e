"""The rows that `rank` reads (trajectories, episodes and chats), and a judge's agreement with them."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from tunewright.base.cache import digest
from tunewright.base.episodes import Message
from tunewright.base.text import as_text
from tunewright.data.rows import BadRow
from tunewright.data.trajectories import Trajectory, has_steps, read_trajectory, scenario_of
from tunewright.judging.transcript import Transcript

SHAPES = "Give trajectories (`steps` or `stepsJson`), chats (`messages`), or `prompt` and `completion`."
# Earlier grades would sway the judge, and spoil the measure of its agreement with them.
GRADES = ("score", "reward", "judge")
PASS_MARK = 0.5


@dataclass(frozen=True)
class Judged:
    """A row of the input, and what the judge is shown of it."""

    row: dict[str, Any]
    transcript: Transcript
    group: str  # equal for attempts at one problem
    known: float | None = None
    error: str | None = None  # why there is nothing to judge


def parse_row(row: dict[str, Any], *, reference: bool, known_field: str | None) -> Judged:
    """Read a row of any shape that `rank` takes. Raises BadRow."""
    known = _known_score(row, known_field)
    if has_steps(row):
        trajectory = read_trajectory(row)
        if episode := trajectory.episode:
            return replace(parse_row(episode, reference=reference, known_field=None), row=row, known=known)
        messages = _trajectory(trajectory)
        return Judged(row, Transcript(messages), digest(trajectory.scenario or messages[0]), known)
    messages, example = _messages(row), _mapping(row, "example")
    replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    error = f"the episode was not played: {row['error']}" if example and row.get("error") else None
    if not replies and error is None:
        raise BadRow("messages", "there is no assistant turn to judge", "Add the reply, or drop the row.")
    target = example.get("target") if example else row.get("reference")
    transcript = Transcript(messages, as_text(target) if reference and target not in (None, "") else None)
    problem = [example.get("id"), example.get("messages")] if example else messages[: replies[-1]]
    return Judged(row, transcript, digest(scenario_of(row) or problem), known, error)


def _messages(row: Mapping[str, Any]) -> list[Message]:
    if "messages" not in row:
        if row.get("prompt") is None or row.get("completion") is None:
            raise BadRow(None, f"the fields {', '.join(row)} hold no conversation", SHAPES)
        turns = {"user": row["prompt"], "assistant": row["completion"]}
        return [{"role": role, "content": as_text(content)} for role, content in turns.items()]
    messages = _nested(row["messages"])
    if not isinstance(messages, list) or not all(isinstance(m, dict) and m.get("role") for m in messages):
        raise BadRow("messages", "it is not a list of messages", "Give each as an object with a `role`.")
    return messages


def _trajectory(trajectory: Trajectory) -> list[Message]:
    steps = trajectory.steps
    if not _mapping(steps[-1], "action"):
        raise BadRow("steps", "the last step has no `action`", "Put the reply in action.parameters.text.")
    task = trajectory.metadata.get("task")
    messages: list[Message] = [{"role": "user", "content": as_text(task or "(The task was not recorded.)")}]
    for step in steps:
        if seen := {key: step[key] for key in ("observation", "environmentState") if step.get(key)}:
            messages.append({"role": "environment", "content": as_text(seen)})
        if action := _mapping(step, "action"):
            messages.append({"role": "assistant", "content": _action_text(action)})
    metrics = trajectory.metrics
    if results := {k: v for k, v in metrics.items() if not any(grade in k.lower() for grade in GRADES)}:
        messages.append({"role": "environment", "content": as_text({"results": results})})
    return messages


def _action_text(action: Mapping[str, Any]) -> str:
    parameters = dict(_mapping(action, "parameters"))
    text = parameters.pop("text", None)
    details = {**action, "parameters": parameters}
    details = {
        k: v for k, v in details.items() if v not in (None, {}) and k not in ("attemptId", "timestamp")
    }
    lines = [f"Action: {as_text(details)}"] if details else []
    return "\n".join(lines if text is None else [*lines, as_text(text)])


def _known_score(row: Mapping[str, Any], field: str | None) -> float | None:
    if field is None and str(row.get("isScored")).lower() == "false":
        return None
    value: Any = row
    for key in [field] if field in row else (field or "score").split("."):
        value = value.get(key) if isinstance(value, dict) else None
    if isinstance(value, dict):
        value = value.get("value")
    if value is None or value == "":
        return None
    # Spreadsheets in many languages write 0,5. In 1,234 the comma could mean either thing.
    text = (
        re.sub(r"^(-?0),(?=\d+$)|^(-?\d+),(?=\d{1,2}$)", r"\1\2.", value) if isinstance(value, str) else value
    )
    with suppress(TypeError, ValueError):
        if math.isfinite(number := float(text)):
            return number
    remedy = "Give known scores as numbers, such as 0.5, or leave the field empty."
    raise BadRow(field or "score", f"{value!r} is not a number", remedy)


def _mapping(row: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    value = _nested(row.get(key))
    return value if isinstance(value, dict) else {}


def _nested(value: Any) -> Any:
    """Tables and database exports hold lists and objects as JSON text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError:
        return value


def agreement(known: Sequence[float], judged: Sequence[float]) -> dict[str, Any] | None:
    """Rank correlation, AUC, accuracy and mean error of the `judged` scores against the `known` ones.

    A figure is None where it is undefined, as a correlation is when one side is constant.
    """
    if not known:
        return None
    from scipy import stats

    pairs = list(zip(known, judged, strict=True))
    result: dict[str, Any] = {"n": len(pairs)}
    result |= dict.fromkeys(["spearman", "p_value", "auc", "accuracy", "majority", "mean_error"])
    if len(pairs) > 2 and len(set(known)) > 1 and len(set(judged)) > 1:
        correlation = stats.spearmanr(known, judged)
        result |= {"spearman": float(correlation.statistic), "p_value": float(correlation.pvalue)}
    if len(set(known)) == 2:
        good, bad = ([score for k, score in pairs if k == side] for side in (max(known), min(known)))
        result["auc"] = float(stats.mannwhitneyu(good, bad).statistic) / (len(good) * len(bad))
    if min(known) >= 0 and max(known) <= 1:
        passing = fmean(k >= PASS_MARK for k in known)
        result["accuracy"] = fmean((k >= PASS_MARK) == (score >= PASS_MARK) for k, score in pairs)
        result["majority"] = max(passing, 1 - passing)
        result["mean_error"] = fmean(abs(k - score) for k, score in pairs)
    return result
