"""What happens around each of TRL's steps: the learning rate, the metrics and the checkpoints."""

import math
import time
from collections.abc import Callable, Mapping
from typing import Any

from transformers import TrainerCallback

from tunewright.train.monitor import Monitor, check_finite
from tunewright_backends.trl.methods import TrlMethod
from tunewright_backends.trl.state import TrainerState


class Progress(TrainerCallback):  # type: ignore[misc]
    def __init__(
        self, method: TrlMethod, state: TrainerState, monitor: Monitor, advance: Callable[[str], None]
    ) -> None:
        self.method = method
        self.training = method.training
        self.trainer_state = state
        self.monitor = monitor
        self.advance = advance

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.trainer_state.restore_moments()

    def on_step_begin(self, args: Any, state: Any, control: Any, optimizer: Any, **_: Any) -> None:
        if state.global_step % self.method.updates == 0:
            self.started = time.perf_counter()
        # Set here, as transformers' own warm-up spends the first step at a rate of zero.
        self.lr = self.training.adam(len(self.training.history)).lr
        for group in optimizer.param_groups:
            group["lr"] = self.lr

    def on_log(self, args: Any, state: Any, control: Any, logs: Mapping[str, float], **_: Any) -> None:
        if "loss" not in logs:
            return
        training = self.training
        metrics = {name: logs[name] for name in ("loss", "grad_norm") if name in logs}
        # A float16 step that overflows is skipped by the trainer, and is no divergence.
        check_finite({"loss": logs["loss"]} if args.fp16 else metrics, len(training.history))
        if state.global_step % self.method.updates:
            return
        metrics |= {"lr": self.lr} | self.method.metrics(logs)
        metrics = {name: value for name, value in metrics.items() if math.isfinite(value)}
        training.log({"seconds": time.perf_counter() - self.started, **metrics})
        self.monitor.check_loss()
        if self.trainer_state.has_moments and self.monitor.checkpointer.is_due():
            self.monitor.checkpointer.save(self.trainer_state.read)
        self.advance(training.latest_figure())
