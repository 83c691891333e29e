"""A floor under every choice that a constraint leaves, so that RL does not stop trying any of them."""

from collections import defaultdict
from collections.abc import Sequence

from tunewright.base.errors import InputError
from tunewright.compute.masks import Mask, allowed_tokens
from tunewright.compute.policy import Group, Row

MOST_OPTIONS = 32  # with more, the model is writing text and not making a choice


def eased(weight: float, step: int, steps: int) -> float:
    """The whole weight for the first half of the run, then less and less of it."""
    return weight * min(1.0, 2 * (1 - step / steps))


def with_options(groups: Sequence[Group], pull: float) -> list[Group]:
    """Add a row for each option of each choice, whose gradient is that of cross-entropy to even odds.

    The pull of an entropy bonus vanishes with an option's probability. This pull does not.
    """
    # Sorted, so that rows with a common prefix fall into one micro-batch.
    return [sorted([*rows, *_option_rows(rows, pull)], key=lambda row: list(row.tokens)) for rows in groups]


def check_choices(groups: Sequence[Group]) -> None:
    if groups and not any(_option_rows(group, 1.0) for group in groups):
        raise InputError(
            f"train.exploration needs a constraint that leaves at most {MOST_OPTIONS} options at some token. "
            "Give one, such as --constraint choices:A,B, or use train.beta for free text."
        )


def _option_rows(group: Group, pull: float) -> list[Row]:
    choices: dict[tuple[tuple[int, ...], Mask], float] = defaultdict(float)
    for row in group:
        for position, mask in zip(row.targets, row.masks or (), strict=False):
            if mask and len(allowed_tokens(mask)) <= MOST_OPTIONS:
                choices[tuple(row.tokens[:position]), mask] += row.weight
    return [
        Row([*before, token], [len(before)], weight / len(options), pull, masks=[mask])
        for (before, mask), weight in choices.items()
        for options in [allowed_tokens(mask)]
        for token in options
    ]
