"""What the metrics of the latest steps say is going wrong, and the remedy."""

from collections.abc import Mapping, Sequence
from statistics import fmean, median
from typing import Any

Lines = Sequence[Mapping[str, Any]]
STEPS_IN_A_ROW = 3
QUIET_STEPS = 50  # that a trouble must stay away before it counts as new
ONE_REPLY = 0.9  # the share of a step's episodes that are the same reply
NEARLY_SOLVED = 0.15  # the share of the way from the lowest reward to the best that may be left
LOSS_WINDOW = 10  # steps


def new_troubles(history: Lines, validations: Lines) -> list[str]:
    """The troubles that begin at the last step. One that comes and goes is not named again and again."""
    found = _troubles(history, validations)
    for end in range(max(len(history) - QUIET_STEPS, 0), len(history) if found else 0):
        for name in _troubles(history[:end], validations):
            found.pop(name, None)
    return list(found.values())


def _troubles(history: Lines, validations: Lines) -> dict[str, str]:
    latest, found = history[-STEPS_IN_A_ROW:], {}
    if len(latest) < STEPS_IN_A_ROW or not all("best_reward" in line for line in latest):
        return {}
    if overfits := _overfitting(history, [line for line in validations if line["step"] < len(history)]):
        found["overfitting"] = overfits
    reward = fmean(line["reward"] for line in latest)
    best = max(line["best_reward"] for line in history if "best_reward" in line)
    had_signal = any(line["tied"] < 1 for line in history)
    lowest = min(line["reward"] for line in history if "reward" in line)
    is_near_best = best - reward <= NEARLY_SOLVED * (best - lowest) + 1e-6 and (had_signal or reward >= 1)
    # The best so far can itself be a failure, such as the cheapest way to give up.
    shares = [latest[-1][key] for key in ("success", "accuracy") if key in latest[-1]]
    is_failing = min(shares) < 0.5 if shares else reward < 0
    if is_near_best and not is_failing:
        return found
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


def _overfitting(history: Lines, validations: Lines) -> str | None:
    if len(validations) < 3:
        return None
    first, second, last = validations[-3:]
    earlier, later = (
        [line["reward"] for line in history[start["step"] : end["step"]] if "reward" in line]
        for start, end in ((first, second), (second, last))
    )
    if (
        first["reward"] > second["reward"] > last["reward"]
        and earlier
        and later
        and fmean(later) > fmean(earlier)
    ):
        return (
            f"The training reward is rising while the validation reward fell from {first['reward']:.3g} to "
            f"{last['reward']:.3g}. The best checkpoint will be kept. Add examples, or take fewer --steps."
        )
    return None


def new_divergence(history: Lines) -> str | None:
    """A warning, after the first window of steps whose SFT loss is far above that of an earlier one."""
    if not history or len(history) % LOSS_WINDOW:
        return None
    lowest = float("inf")
    for end in range(LOSS_WINDOW, len(history) + 1, LOSS_WINDOW):
        loss = median(line["loss"] for line in history[end - LOSS_WINDOW : end])
        if loss > max(3 * lowest, lowest + 2):
            if end < len(history):
                return None
            return (
                f"The loss has risen from {lowest:.2g} to {loss:.2g}, so the adapter has lost what it had "
                "learned. Stop, and train again with a fifth of the --lr."
            )
        lowest = min(lowest, loss)
    return None
