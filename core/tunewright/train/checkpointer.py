"""When a stage saves its checkpoints, and where it goes on from."""

import logging
import time
from collections.abc import Callable
from dataclasses import replace

from tunewright.base.errors import InputError
from tunewright.base.process import uninterrupted
from tunewright.compute.policy import State
from tunewright.train.checkpoints import Checkpoint
from tunewright.train.training import Training
from tunewright.train.validation import best_step

log = logging.getLogger(__name__)

CHECKPOINT_SECONDS = 120


class Checkpointer:
    """Saves a training stage's checkpoints when they are due, and restores the newest one on resuming."""

    def __init__(self, training: Training) -> None:
        self.training = training
        self.saved_step, self.saved_at = 0, time.monotonic()

    def restore(self) -> State | None:
        """Take the stage's history back to the newest checkpoint, and return its state, if there is one."""
        training, checkpoint = self.training, self.training.checkpoints.latest()
        if checkpoint is None:
            training.rewind([])
            return None
        if checkpoint.examples != training.digest:
            raise InputError(
                f"The examples of '{training.name}' are not those that its checkpoint was trained on. "
                "Put the task and its data back as they were, or start a new run with another --out."
            )
        training.rewind(checkpoint.history, checkpoint.validations)
        self.saved_step = len(checkpoint.history)
        log.info(f"{training.name}: going on after step {self.saved_step} of {training.steps}.")
        return checkpoint.state

    def is_due(self) -> bool:
        """Whether a checkpoint is due after the latest step. Every process must call this, and all agree."""
        training, every = self.training, self.training.options.checkpoint_every
        if len(training.history) == training.steps:
            return True
        if every:
            return len(training.history) % every == 0
        return any(training.world.gather(time.monotonic() - self.saved_at > CHECKPOINT_SECONDS))

    def save(self, get_state: Callable[[], State]) -> None:
        """Save a checkpoint of the latest step, unless there is one, and delete those no longer needed."""
        training, checkpoints = self.training, self.training.checkpoints
        step = len(training.history)
        if step == self.saved_step:
            return
        with uninterrupted():
            state = get_state()
            state = replace(state, adapter=training.described(state.adapter))
            checkpoints.save(Checkpoint(state, training.history, training.validations, training.digest))
            self.saved_step, self.saved_at = step, time.monotonic()
            earlier = [saved for saved in checkpoints.steps() if saved <= step]
            newest = earlier[-training.options.keep_checkpoints :]
            checkpoints.prune([*newest, best_step(training.validations) or step])
