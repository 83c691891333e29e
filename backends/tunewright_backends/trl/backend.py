"""A stage goes to one of TRL's trainers. Evaluation runs on the torch backend."""

import gc
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import huggingface_hub.constants
import torch

from tunewright import Context, InputError
from tunewright.adapters.adapter import Adapter
from tunewright.base.terminal import progress_bar
from tunewright.train.checkpoints import Checkpointer
from tunewright.train.training import Training
from tunewright_backends.torch.backend import TorchBackend
from tunewright_backends.torch.hardware import memory_errors
from tunewright_backends.trl.config import check_config, make_config
from tunewright_backends.trl.options import TrlOptions


class TrlBackend(TorchBackend):
    options: TrlOptions

    def __init__(self, options: TrlOptions, context: Context) -> None:
        super().__init__(options, context)
        if options.config:
            check_config(options.config)

    def run_stage(self, training: Training) -> Adapter:
        remedy = "Lower backend.micro_batch or --max-tokens"
        with tempfile.TemporaryDirectory() as scratch, self._quiet(), memory_errors(remedy):
            adapter = self._train(training, scratch)
        gc.collect()  # evaluation loads the model again
        torch.cuda.empty_cache()
        return adapter

    def _train(self, training: Training, scratch: str) -> Adapter:
        # TRL takes seconds to import, and evaluation has no need of it.
        from transformers import PrinterCallback

        from tunewright_backends.trl.methods import METHODS
        from tunewright_backends.trl.progress import Progress
        from tunewright_backends.trl.state import TrainerState, with_adapter

        if training.method not in METHODS:
            raise InputError(f"TRL has no trainer for '{training.method}'. Use --backend torch.")
        method = METHODS[training.method](training, self.options)
        checkpointer = Checkpointer(training)
        resumed = checkpointer.restore()
        steps = range(len(training.history), training.steps)
        if resumed and not steps:
            return resumed.adapter
        # The config comes first: it tells transformers to load the model in shards.
        config = make_config(method, self, len(steps), scratch)
        sharded = config.world_size > 1 and not self.options.load_in_4bit
        network, first = with_adapter(self.load_network(training.job.context.model_name(), sharded), training)
        trainer = method.trainer(network, config, steps)
        state = TrainerState(trainer, first, resumed)
        with progress_bar(training.name, training.steps, steps.start) as advance:
            trainer.remove_callback(PrinterCallback)
            trainer.add_callback(Progress(method, state, checkpointer, advance))
            trainer.train()
        adapter = state.adapter()
        trainer.accelerator.free_memory()
        return adapter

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
