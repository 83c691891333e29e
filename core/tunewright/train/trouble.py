"""What the metrics of the latest steps say is going wrong, and the remedy."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

Lines = Sequence[Mapping[str, Any]]
STEPS_IN_A_ROW = 3
QUIET_STEPS = 50  # that a trouble must stay away before it counts as new
ONE_REPLY = 0.9  # the share of a step's episodes that are the same reply
NEARLY_SOLVED = 0.15  # the share of the way from the lowest reward to the best that may be left


def new_troubles(history: Lines) -> list[str]:
    """The troubles that begin at the last step. One that comes and goes is not named again and again."""
    found = _troubles(history)
    for end in range(max(len(history) - QUIET_STEPS, 0), len(history) if found else 0):
        for name in _troubles(history[:end]):
            found.pop(name, None)
    return list(found.values())


def _troubles(history: Lines) -> dict[str, str]:
    latest = history[-STEPS_IN_A_ROW:]
    if len(latest) < STEPS_IN_A_ROW or not all("best_reward" in line for line in latest):
        return {}
    reward = fmean(line["reward"] for line in latest)
    best = max(line["best_reward"] for line in history if "best_reward" in line)
    had_signal = any(line["tied"] < 1 for line in history)
    lowest = min(line["reward"] for line in history if "reward" in line)
    is_near_best = best - reward <= NEARLY_SOLVED * (best - lowest) + 1e-6 and (had_signal or reward >= 1)
    # The best so far can itself be a failure, such as the cheapest way to give up.
    shares = [latest[-1][key] for key in ("success", "accuracy") if key in latest[-1]]
    is_failing = min(shares) < 0.5 if shares else reward < 0
    if is_near_best and not is_failing:
        return {}
    found = {}
    all_tied = all(line["tied"] == 1 for line in latest)
    if all(line["truncated"] == 1 for line in latest):
        found["truncation"] = (
            "Every reply is cut off at the token limit. Raise --max-tokens, or add --reward length to pay "
            "for short replies."
        )
    if all(line["same_reply"] >= ONE_REPLY for line in latest) or (all_tied and had_signal):
        found["collapse"] = (
            f"The model has collapsed: its attempts no longer differ, and earn {reward:.3g} where the best "
            f"so far earned {best:.3g}. Train again with a lower --lr, a higher --temperature or "
            "-o train.beta=0.1, and check that giving up does not pay."
        )
    elif all_tied:
        found["ties"] = (
            "All groups are tied, so there is nothing to learn from. Give partial credit, raise --group-size "
            "or --temperature, or start --from an SFT adapter."
        )
    return found
