"""The training loop that every method shares."""

import logging
import math
import time
from typing import Any

from tunewright.adapters.adapter import Adapter
from tunewright.adapters.store import load_adapter
from tunewright.base.errors import RunError, TunewrightError
from tunewright.base.process import uninterrupted
from tunewright.base.terminal import progress_bar
from tunewright.chat.local import LocalModel
from tunewright.compute.policy import Metrics, State
from tunewright.train.checkpoints import Checkpointer
from tunewright.train.estimate import report_time
from tunewright.train.method import Batch, Method
from tunewright.train.microbatch import accumulate, share_groups, sum_metrics
from tunewright.train.training import Training
from tunewright.train.validation import best_step

log = logging.getLogger(__name__)


class Diverged(RunError):
    """Raised when a metric is not finite. The weights may be damaged already, so they are not saved."""


def train(training: Training, model: LocalModel, method: Method[Any]) -> Adapter:
    """Train, from the newest checkpoint if there is one. Returns the best validated adapter, or the last."""
    loop = Loop(training, model, method)
    try:
        loop.run()
    except (KeyboardInterrupt, TunewrightError) as error:
        if not isinstance(error, Diverged) and loop.between_steps:
            loop.save()
        if saved := loop.checkpointer.saved_step:
            where = loop.checkpointer.checkpoints.path(saved)
            log.warning(f"'{training.name}' is saved up to step {saved}, in {where}.")
        raise
    best = best_step(training.validations)
    if best is None or best == len(training.history):
        return model.policy.get_state().adapter
    log.info(f"{training.name}: step {best} did best on the validation rows, and is the one kept.")
    return load_adapter(loop.checkpointer.checkpoints.path(best))


class Loop:
    def __init__(self, training: Training, model: LocalModel, method: Method[Any]) -> None:
        self.training = training
        self.options = training.options
        self.policy = model.policy
        self.method = method
        self.budget = self.options.token_budget
        self.between_steps = True  # whether the weights are those of the last logged step
        self.checkpointer = Checkpointer(training)
        restored = self.checkpointer.restore()
        self.policy.set_state(restored or State(training.first_adapter(self.policy.linear_shapes())))

    def run(self) -> None:
        training, first = self.training, len(self.training.history)
        with progress_bar(training.name, training.steps, first) as advance:
            self._validate()  # one that a stop cut short
            for step in range(first, training.steps):
                if reason := self.method.reason_to_stop():
                    log.warning(f"{training.name} stops after step {step}: {reason}.")
                    self._validate(is_last=True)
                    break
                metrics = self._step(step)
                report_time(training, first)
                self._validate()
                if self.checkpointer.is_due():
                    self.save()
                shown = "reward" if "reward" in metrics else "loss"
                advance(f"{shown} {metrics[shown]:.3f}")
        self.save()

    def save(self) -> None:
        self.checkpointer.save(self.policy.get_state)

    def _step(self, step: int) -> Metrics:
        started = time.perf_counter()
        batch, adam = self.method.batch(step), self.training.adam(step)
        losses = self._gradient(batch, step) if batch.groups else {"loss": 0.0}
        with uninterrupted():
            self.between_steps = False
            for update in range(batch.updates if batch.groups else 0):
                losses = self._gradient(batch, step) if update else losses
                losses |= check_finite(self.policy.optim_step(adam), step)
            metrics = losses | {"lr": adam.lr} | batch.metrics
            self.training.log({"seconds": time.perf_counter() - started, **metrics})
            self.between_steps = True
        return metrics

    def _gradient(self, batch: Batch, step: int) -> Metrics:
        world = self.training.world
        mine = share_groups(world, batch.groups, batch.loss.splits_groups)
        losses, self.budget = accumulate(self.policy, mine, batch.loss, self.budget)
        return check_finite(sum_metrics(world, losses), step)

    def _validate(self, is_last: bool = False) -> None:
        training, every = self.training, self.options.validate_every
        step = len(training.history)
        if not every or not step or (step % every and step < training.steps and not is_last):
            return
        if all(line["step"] != step for line in training.validations):
            metrics = check_finite(self.method.validate(), step - 1)
            with uninterrupted():
                training.log_validation(metrics)
                if best_step(training.validations) == step:
                    self.save()


def check_finite(metrics: Metrics, step: int) -> Metrics:
    """Return the metrics of a step (counted from 0), or stop the run if any of them is not finite."""
    for name, value in metrics.items():
        if not math.isfinite(value):
            raise Diverged(
                f"The {name} became {value} at step {step + 1}. "
                "Train again with a lower --lr, anew or --from a checkpoint."
            )
    return metrics
