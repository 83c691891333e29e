"""Trying a reward on the file's own targets, before any model is graded with it."""

from collections import Counter
from collections.abc import Sequence

from tunewright import Example, Ungraded
from tunewright.base.seeds import seeded_sample
from tunewright.play.rewards import TargetReward

NEAR_ONE = 0.9
ROWS_FOR_A_CONSTANT = 300


def grading_warnings(name: str, reward: TargetReward, examples: Sequence[Example]) -> list[str]:
    """Warnings of targets that no reply can match, and of a reply that matches nearly all."""
    targets = {e.id: reward.target_text(e.target) for e in examples if e.target is not None}
    counts = Counter(targets.values())
    failing = {text for text in counts if _value(reward, text, text) != 1}
    warnings = []
    if ids := [id for id, text in targets.items() if text in failing]:
        warnings.append(
            f"With the reward '{name}', {len(ids):,} of {len(targets):,} targets do not score 1 against "
            f"themselves, so no reply can. The first is {ids[0]}. Correct them, or pick another --reward."
        )
    sample = seeded_sample([text for text in targets.values() if text not in failing], ROWS_FOR_A_CONSTANT, 0)
    for reply, _ in Counter(sample).most_common(2) if len(sample) > 1 else ():
        if (mean := _mean_if_near_one(reward, reply, sample)) is not None:
            shown = reply if len(reply) <= 60 else f"{reply[:60]}..."
            return [
                *warnings,
                f"With the reward '{name}', always replying {shown!r} scores about {mean:.2f}, so a high "
                "score shows little. Add rows with other answers, or pick a --reward that tells them apart.",
            ]
    return warnings


def _mean_if_near_one(reward: TargetReward, reply: str, targets: Sequence[str]) -> float | None:
    lost = 0.0
    for target, count in Counter(targets).items():
        lost += count * (1 - _value(reward, reply, target))
        if lost > (1 - NEAR_ONE) * len(targets) + 1e-9:
            return None
    return 1 - lost / len(targets)


def _value(reward: TargetReward, reply: str, target: str) -> float:
    try:
        return reward.grade_text(reply, target).value or 0.0
    except Ungraded:
        return 0.0
