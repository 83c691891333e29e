"""What happens between a stage's steps on any backend: validation, checkpoints, and going back."""

import logging
import math
from collections.abc import Callable, Mapping
from statistics import fmean
from typing import Any

from tunewright.adapters.adapter import Adapter
from tunewright.adapters.store import load_adapter
from tunewright.base.process import uninterrupted
from tunewright.compute.policy import Metrics, State
from tunewright.train.checkpoints import Checkpointer
from tunewright.train.selection import has_collapsed
from tunewright.train.training import Diverged, Training

log = logging.getLogger(__name__)

MOST_RETRIES = 4
LOW_WINDOW, HIGH_WINDOW = 10, 20  # steps


class Monitor:
    """Validates a stage, keeps its best checkpoint, and takes it back there after a divergence."""

    def __init__(self, training: Training) -> None:
        self.training = training
        self.checkpointer = Checkpointer(training)
        self._lowest_loss, self._steps_read = math.inf, 0

    def run(self, train_from: Callable[[State | None], Adapter]) -> Adapter:
        """Train until no divergence is left, and return the adapter to keep.

        `train_from` takes the remaining steps from a state, or from the stage's start, and returns the last
        adapter. It calls `check_loss` and `validate` after its steps.
        """
        training, state = self.training, self.checkpointer.restore()
        while True:
            try:
                last = train_from(state)
                break
            except Diverged as error:
                if not self._may_retry():
                    raise
                state = self._go_back(error)
        best = training.best_step
        if best is None or best == len(training.history):
            return last
        if best == 0:
            if not training.did_only_harm:
                log.info(f"{training.name}: its start still does best, and is kept. Train for more steps.")
            return training.start or last
        log.info(f"{training.name}: step {best} did best on the validation rows, and is the one kept.")
        return load_adapter(self.checkpointer.checkpoints.path(best))

    def check_loss(self) -> None:
        """Raise Diverged if each of SFT's latest batches has a loss far above an earlier level."""
        history = self.training.history
        if self.training.method != "sft" or not self.training.options.safeguard:
            return
        for end in range(max(self._steps_read + 1, LOW_WINDOW), len(history) + 1):
            level = fmean(line["loss"] for line in history[end - LOW_WINDOW : end])
            self._lowest_loss, self._steps_read = min(self._lowest_loss, level), end
        loss = min((line["loss"] for line in history[-HIGH_WINDOW:]), default=0)
        if loss > max(3 * self._lowest_loss, self._lowest_loss + 0.1):
            cause = f"The loss rose from {self._lowest_loss:.2g} to over {loss:.2g} by step {len(history)}."
            raise Diverged(cause, last_sound_step=len(history) - HIGH_WINDOW - 1)

    def validate(self, measure: Callable[[], Mapping[str, Any]], get_state: Callable[[], State]) -> None:
        """Validate the latest step and save it if it is the best. Raise Diverged if it has collapsed."""
        training, step = self.training, len(self.training.history)
        kept = training.best_validation
        if all(line["step"] != step for line in training.validations):
            metrics = dict(measure())
            check_finite({name: value for name, value in metrics.items() if name != "rows"}, step - 1)
            if kept and training.options.safeguard and has_collapsed(kept, metrics, training.history):
                metrics["collapsed"] = True
            with uninterrupted():
                training.log_validation(metrics)
                if training.best_step == step:
                    self.checkpointer.save(get_state)
        if kept and (latest := training.validations[-1]).get("collapsed") and self._may_retry():
            key = "reward" if "reward" in kept else "loss"
            raise Diverged(
                f"The validation {key} went from {kept[key]:.2g} to {latest[key]:.2g} by step {step}."
            )

    def _may_retry(self) -> bool:
        return self.training.options.safeguard and len(self.training.divergences) < MOST_RETRIES

    def _go_back(self, error: Diverged) -> State | None:
        """Only a validated step or the start will do. Other checkpoints follow the clock, not the seed."""
        training = self.training
        step = training.best_step or 0
        step = step if step <= error.last_sound_step else 0
        with uninterrupted():
            training.divergences.append(len(training.history))
            state = self.checkpointer.go_back(step)
        self._lowest_loss, self._steps_read = math.inf, 0
        log.warning(f"{training.name}: {error.cause} Going back to step {step}, with lr {training.lr:g}.")
        return state


def check_finite(metrics: Metrics, step: int) -> Metrics:
    """Return the metrics of a step (counted from 0), or raise Diverged if any of them is not finite."""
    for name, value in metrics.items():
        if not math.isfinite(value):
            raise Diverged(f"The {name} became {value} at step {step + 1}.")
    return metrics
