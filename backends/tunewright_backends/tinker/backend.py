"""Runs on Tinker: what is checked and said before they start, and their training stages."""

import logging
from importlib.metadata import version
from typing import Any

from tunewright import Backend, Context, InputError, load_adapter
from tunewright.adapters.adapter import Adapter
from tunewright.chat.local import LocalModel
from tunewright.run.run import Run
from tunewright.train import TrainStage, begin_method, train_policy
from tunewright.train.training import Training
from tunewright_backends.tinker.billing import Meter, forecast
from tunewright_backends.tinker.options import TinkerOptions
from tunewright_backends.tinker.policy import TinkerPolicy
from tunewright_backends.tinker.service import Service
from tunewright_backends.tinker.weights import hosted_path

log = logging.getLogger(__name__)

DEFAULT_MODEL = "Qwen/Qwen3-8B"
ALPHA = 32  # of every adapter on Tinker, whatever its rank
USAGE = "tinker.json"
SAMPLING_STAGES = ("grpo", "dpo", "eval", "rollout", "optimize-prompt")  # DPO scores with a sampler
WHOLE_STEP = 10**9


class TinkerBackend(Backend):
    """Tokens go to Tinker and log-probabilities come back. Templates, tasks and rewards run here."""

    hosted = True

    def __init__(self, options: TinkerOptions, context: Context) -> None:
        self.options = options
        self.context = context
        self.meter = Meter(options.token_cap)
        self.service = Service(options.timeout, self.meter)

    def default_model(self) -> str:
        """A dense model, whose adapter covers all of its blocks' layers."""
        return DEFAULT_MODEL

    def describe(self) -> dict[str, Any]:
        """The SDK's version. Nothing is sent."""
        return {"sdk": version("tinker")}

    def load(self, model: str) -> TinkerPolicy:
        """A base model that Tinker offers."""
        return TinkerPolicy(model, self.service, self.options, self.context.settings.seed)

    def check_run(self, run: Run) -> None:
        """Refuse what Tinker cannot do, and say how many tokens the rest will use."""
        pending = {stage.name: stage.kind for stage in run.record.stages if stage.status == "pending"}
        if not pending:
            return
        for source in run.record.adapter_hashes:
            hosted_path(load_adapter(source), source)
        for name in pending:
            if isinstance(stage := run.stages[name], TrainStage):
                _check_training(name, stage.options)
        model = self.context.model_name()
        for name, kind in pending.items():
            if isinstance(run.stages[name], TrainStage):
                self.service.model(model, "trainable")
            if kind in SAMPLING_STAGES:
                self.service.model(model, "sampleable")
        self.service.model(model)
        self.meter.keep_in(run.folder / USAGE)
        forecasts = {name: forecast(run, name, kind) for name, kind in pending.items()}
        lines = ["Tinker bills by the token. This run will use:"]
        lines += [f"  {name}: {tokens}" for name, tokens in forecasts.items()]
        if any(tokens.replies for tokens in forecasts.values()):
            lines.append(
                "Where a task has several turns, each further reply is billed with its whole prompt."
            )
        log.info("\n".join([*lines, self._cap_note()]))
        certain, cap = sum(tokens.certain for tokens in forecasts.values()), self.options.token_cap
        if cap and self.meter.total + certain > cap:
            raise InputError(
                f"The run needs at least {self.meter.total + certain:,} tokens, which is over the cap of "
                f"{cap:,}. Raise -o backend.token_cap, or train for fewer steps."
            )

    def run_stage(self, training: Training) -> Adapter:
        """Train with the usual loop, and have Tinker keep the result, from which it evaluates later."""
        # Tinker divides a batch by itself, and every call waits its turn there.
        training.options.token_budget = WHOLE_STEP
        model = self.context.load_model()
        assert isinstance(model, LocalModel)
        adapter = train_policy(training, model, begin_method(training, model))
        path, rest = hosted_path(adapter, training.name), self.service.rest
        self.service.ask("keep the adapter", lambda: rest.set_checkpoint_ttl_from_tinker_path(path, None))
        log.info(f"{training.name}: Tinker stores a copy of the adapter at {path}, until you delete it.")
        return adapter

    def close(self) -> None:
        """End the session, and say what was used."""
        self.service.close()
        if self.meter.total:
            used = self.meter.used
            kinds = f"{used.prefill:,} prefill, {used.sample:,} sample, {used.train:,} train"
            log.info(f"Tokens used on Tinker: {self.meter.total:,} ({kinds}).")

    def _cap_note(self) -> str:
        used = f"{self.meter.total:,} tokens are used already. " if self.meter.total else ""
        if self.options.token_cap:
            return f"{used}The cap is {self.options.token_cap:,} tokens."
        return f"{used}There is no cap; set one with the option backend.token_cap."


def _check_training(name: str, options: Any) -> None:
    if options.alpha not in (None, ALPHA):
        raise InputError(
            f"'{name}' asks for an alpha of {options.alpha:g}, and Tinker's is always {ALPHA}. "
            "Leave alpha out, and change the learning rate instead."
        )
    if (temperature := getattr(options, "temperature", 1)) != 1:
        log.warning(
            f"'{name}' samples at temperature {temperature:g}, but Tinker computes gradients at temperature "
            "1, so they differ from a local run's. Set the temperature to 1 for an unbiased gradient."
        )
