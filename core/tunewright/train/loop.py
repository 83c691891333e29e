"""The training loop that every method shares."""

import logging
import time
from typing import Any

from tunewright.adapters.adapter import Adapter
from tunewright.base.errors import TunewrightError
from tunewright.base.process import uninterrupted
from tunewright.base.terminal import progress_bar
from tunewright.chat.local import LocalModel
from tunewright.compute.policy import Metrics, State
from tunewright.train.estimate import report_time
from tunewright.train.method import Batch, Method
from tunewright.train.microbatch import accumulate, share_groups, sum_metrics
from tunewright.train.monitor import Monitor, check_finite
from tunewright.train.training import Diverged, Training

log = logging.getLogger(__name__)


def train(training: Training, model: LocalModel, method: Method[Any]) -> Adapter:
    """Train, from the newest checkpoint if there is one. Returns the best validated adapter, or the last."""
    loop = Loop(training, model, method)
    try:
        return loop.monitor.run(loop.run)
    except (KeyboardInterrupt, TunewrightError) as error:
        if not isinstance(error, Diverged) and loop.between_steps:
            loop.save()
        if saved := loop.checkpointer.saved_step:
            where = loop.checkpointer.checkpoints.path(saved)
            log.warning(f"'{training.name}' is saved up to step {saved}, in {where}.")
        raise


class Loop:
    def __init__(self, training: Training, model: LocalModel, method: Method[Any]) -> None:
        self.training = training
        self.policy = model.policy
        self.method = method
        self.budget = training.options.token_budget
        self.between_steps = False  # whether the weights are those of the last logged step
        self.monitor = Monitor(training)
        self.checkpointer = self.monitor.checkpointer

    def run(self, state: State | None) -> Adapter:
        """Take the remaining steps from a checkpoint's state, or from the start."""
        training, first = self.training, len(self.training.history)
        self.policy.set_state(state or State(training.first_adapter(self.policy.linear_shapes())))
        self.between_steps = True
        with progress_bar(training.name, training.steps, first) as advance:
            self._review()  # the start, or a step whose review a stop cut short
            for step in range(first, training.steps):
                if reason := self.method.reason_to_stop():
                    log.warning(f"{training.name} stops after step {step}: {reason}.")
                    if training.validation_examples:
                        self.monitor.validate(self.method.validate, self.policy.get_state)
                    break
                self._step(step)
                report_time(training, first)
                self._review()
                if self.checkpointer.is_due():
                    self.save()
                advance(training.latest_figure())
        self.save()
        return self.policy.get_state().adapter

    def save(self) -> None:
        self.checkpointer.save(self.policy.get_state)

    def _review(self) -> None:
        self.monitor.check_loss()
        if self.training.validates_after(len(self.training.history)):
            self.monitor.validate(self.method.validate, self.policy.get_state)

    def _step(self, step: int) -> None:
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

    def _gradient(self, batch: Batch, step: int) -> Metrics:
        world = self.training.world
        mine = share_groups(world, batch.groups, batch.loss.splits_groups)
        losses, self.budget = accumulate(self.policy, mine, batch.loss, self.budget)
        return check_finite(sum_metrics(world, losses), step)
