"""A best and a worst episode of each RL step, kept for the report and now and then shown."""

import logging
import textwrap
from collections.abc import Sequence

from tunewright.base.episodes import Episode, replies_in_brief
from tunewright.base.text import as_text
from tunewright.train.training import Training

log = logging.getLogger(__name__)

TIMES_SHOWN = 5
WIDTH = 160


def keep_samples(training: Training, step: int, played: Sequence[Sequence[Episode]]) -> None:
    """They come from the group whose rewards differ most, since that is where the step learns most."""
    ranked = [
        sorted((e for e in group if e.value is not None), key=lambda e: e.value or 0) for group in played
    ]
    if not any(ranked):
        return
    group = max(filter(None, ranked), key=lambda group: (group[-1].value or 0) - (group[0].value or 0))
    best, worst = group[-1], group[0]
    training.log_samples({"best": best.to_json(), "worst": worst.to_json()})
    if step % max(training.steps // TIMES_SHOWN, TIMES_SHOWN) == 0:
        asked = (
            as_text(best.example.messages[-1].get("content")) if best.example.messages else best.example.id
        )
        lines = [f"step {step + 1}: {asked}"]
        lines += [
            f"{name} ({e.value:.3g}): {replies_in_brief(e)}" for name, e in (("best", best), ("worst", worst))
        ]
        log.info(f"{training.name}, " + "\n  ".join(textwrap.shorten(line, WIDTH) for line in lines))
