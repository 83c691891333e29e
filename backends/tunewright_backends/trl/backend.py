"""A stage goes to one of TRL's trainers. Evaluation runs on the torch backend."""

import gc
import logging
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, cast

import huggingface_hub.constants
import torch

from tunewright import Context, InputError
from tunewright.adapters.adapter import Adapter
from tunewright.base.terminal import progress_bar
from tunewright.compute.policy import State
from tunewright.train.monitor import Monitor
from tunewright.train.stage import validate_adapter
from tunewright.train.training import Training
from tunewright_backends.torch.backend import TorchBackend
from tunewright_backends.torch.hardware import memory_errors
from tunewright_backends.trl.config import check_config, make_config
from tunewright_backends.trl.options import TrlOptions

log = logging.getLogger(__name__)


class TrlBackend(TorchBackend):
    options: TrlOptions

    def __init__(self, options: TrlOptions, context: Context) -> None:
        super().__init__(options, context)
        if options.config:
            check_config(options.config)

    def run_stage(self, training: Training) -> Adapter:
        if shards := [key for key in ("fsdp", "deepspeed", "use_vllm") if self.options.config.get(key)]:
            if training.options.validate_every:
                raise InputError(f"With {shards[0]}, TRL does not validate. Leave validate_every out.")
            log.info(f"{training.name}: with {shards[0]} there is no validation, and the last step is kept.")
            training.validation_examples = ()
        monitor = Monitor(training)
        return monitor.run(partial(self._train_from, monitor))

    def _train_from(self, monitor: Monitor, state: State | None) -> Adapter:
        """A trainer takes the steps up to the next validation, and then makes room for its model."""
        training = monitor.training
        monitor.check_loss()
        for stop in range(len(training.history), training.steps + 1):
            validates = training.validates_after(stop)
            if stop > len(training.history) and (validates or stop == training.steps):
                remedy = "Lower backend.micro_batch or --max-tokens"
                with tempfile.TemporaryDirectory() as scratch, self._quiet(), memory_errors(remedy):
                    state = self._train(monitor, state, stop, scratch)
                gc.collect()
                torch.cuda.empty_cache()
            if validates:
                monitor.validate(partial(self._validate, training, state), partial(cast, State, state))
        assert state is not None
        return state.adapter

    def _validate(self, training: Training, state: State | None) -> Mapping[str, Any]:
        context = training.job.context
        try:
            return validate_adapter(training, state.adapter if state else None)
        finally:
            context.unload_model(context.model_name())

    def _train(self, monitor: Monitor, resumed: State | None, stop: int, scratch: str) -> State:
        # TRL takes seconds to import, and evaluation has no need of it.
        from transformers import PrinterCallback

        from tunewright_backends.trl.methods import METHODS
        from tunewright_backends.trl.progress import Progress
        from tunewright_backends.trl.state import TrainerState, with_adapter

        training = monitor.training
        if training.method not in METHODS:
            raise InputError(f"TRL has no trainer for '{training.method}'. Use --backend torch.")
        method, steps = METHODS[training.method](training, self.options), range(len(training.history), stop)
        # The config comes first: it tells transformers to load the model in shards.
        config = make_config(method, self, len(steps), scratch)
        sharded = config.world_size > 1 and not self.options.load_in_4bit
        network, first = with_adapter(self.load_network(training.job.context.model_name(), sharded), training)
        trainer = method.trainer(network, config, steps)
        state = TrainerState(trainer, first, resumed)
        with progress_bar(training.name, training.steps, steps.start) as advance:
            trainer.remove_callback(PrinterCallback)
            trainer.add_callback(Progress(method, state, monitor, advance))
            trainer.train()
        last = state.read() if state.has_moments else State(state.adapter())
        trainer.accelerator.free_memory()
        return last

    @contextmanager
    def _quiet(self) -> Iterator[None]:
        import datasets

        hub: Any = huggingface_hub.constants
        disabled = hub.HF_HUB_DISABLE_TELEMETRY
        # The variable of this name is read on import, which is past.
        hub.HF_HUB_DISABLE_TELEMETRY = disabled or not self.options.telemetry
        datasets.disable_progress_bars()
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*rollout_func.*experimental")
                yield
        finally:
            hub.HF_HUB_DISABLE_TELEMETRY = disabled
