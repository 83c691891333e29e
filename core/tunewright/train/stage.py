"""What the training stages share: where they start, who runs them, and what they save."""

import logging
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, Generic, Protocol, cast, runtime_checkable

from tunewright.adapters.adapter import Adapter
from tunewright.adapters.models import find_model
from tunewright.adapters.store import save_adapter
from tunewright.base.episodes import Demonstration, Example, Split
from tunewright.base.errors import InputError
from tunewright.base.process import collector_paused
from tunewright.base.seeds import seeded_sample
from tunewright.chat.constraints import Choices, ConstraintSetting
from tunewright.chat.local import LocalModel
from tunewright.compute.policy import Row
from tunewright.host.context import Context
from tunewright.host.job import Job
from tunewright.run.run import Run, StageResult
from tunewright.train.encoding import Draft, Encoder, weighted_rows
from tunewright.train.estimate import report_memory, tokens_that_fit
from tunewright.train.loop import train
from tunewright.train.method import Method, OptionsT
from tunewright.train.training import Training
from tunewright.train.trials import end_token_problem
from tunewright.train.validation import best_step
from tunewright.tuned.interface import settled
from tunewright.tuned.model import TunedModel

log = logging.getLogger(__name__)
Gathered = tuple[Sequence[Example], Mapping[str, Sequence[Row]]]


@runtime_checkable
class StageRunner(Protocol):
    """A backend that takes over whole training stages. One that validates sets `validates = True`."""

    def run_stage(self, training: Training) -> Adapter:
        """Train, and return the adapter."""


class TrainStage(Generic[OptionsT]):
    """The stage of a training method. A subclass names its `Method`, and may change the examples or rows."""

    name: ClassVar[str]  # the stage's kind, as the adapter's record has it
    method: ClassVar[type[Method[Any]]]
    lacking = "answer to imitate"  # what examples without rows lack, and the remedy if all do
    remedy = "Add targets, or name their column, or use --method grpo."
    makes_adapter = True
    shares_work = True

    def __init__(self, options: OptionsT, context: Context) -> None:
        self.options = options
        self.context = context
        self.adapter_sources = [options.start]
        self._gathered: dict[Split, Gathered] = {}
        self._tuned = TunedModel.open(None, context)  # an adapter from elsewhere, if it starts from one
        self._system_prompt = context.settings.system_prompt

    def examples(self, job: Job, split: Split) -> Sequence[Example]:
        """The examples to train or validate on. The stage's limit is applied afterwards."""
        return job.examples(split)

    def rows(self, job: Job, example: Example) -> list[Row]:
        """What the method learns from one example. By default, the task's demonstration."""
        demonstration = job.task.demonstration(example)
        return self.encode(demonstration) if demonstration else []

    def usable(self, rows: list[Row]) -> bool:
        """Whether an example's rows can still be trained on after they were cut to the length limit."""
        return bool(rows)

    def fit_options(self, examples: Sequence[Example]) -> OptionsT:
        """The options to train with, once the training examples are known."""
        return self.options

    def fitted_options(self, run: Run, name: str) -> OptionsT:
        """The options with what `fit_options` chose. A resumed stage keeps its earlier choice."""
        entry = run.record.stage(name)
        if entry.chosen is None:
            fitted = self.fit_options(self.gather(run)[0])
            entry.chosen = {key: value for key, value in fitted if value != getattr(self.options, key)}
        options = self.options.model_copy(update=entry.chosen)
        if "token_budget" not in options.model_fields_set and not self.context.backend().hosted:
            config = find_model(self.context.model_name()).config
            budget = tokens_that_fit(config, self.context.backend().describe(), options.rank)
            options.token_budget = budget or options.token_budget
        return options

    def encode(self, demonstration: Demonstration) -> list[Row]:
        """A demonstration as token rows, under the run's system prompt."""
        return weighted_rows(self.context.template(), demonstration, self._system_prompt)

    def sample(self, job: Job, split: Split) -> list[Example]:
        """`examples`, or a seeded sample of them if the options set a limit."""
        limit = self.options.limit if split == "train" else self.options.validation_limit
        return seeded_sample(self.examples(job, split), limit, job.settings.seed)

    def gather(self, run: Run, split: Split = "train") -> Gathered:
        """The examples of a split and, where they are known beforehand, their rows."""
        if split not in self._gathered:
            encoder = Encoder(partial(self._draft, run.job), self.usable, self.lacking, self.remedy)
            with collector_paused():
                self._gathered[split] = self._encode_all(encoder, self.sample(run.job, split), split)
        return self._gathered[split]

    def _draft(self, job: Job, example: Example) -> list[Row] | Draft:
        """`rows` or, where a stage knows what they will hold, a draft that is tokenised when it is used."""
        return self.rows(job, example)

    def _encode_all(self, encoder: Encoder, examples: Sequence[Example], split: Split) -> Gathered:
        longest = self.context.template().context_length
        rows = encoder.encode(examples, min(self.options.max_tokens or longest, longest), split)
        return [example for example in examples if example.id in rows], rows

    def check(self, run: Run, name: str) -> None:
        """Refuse a backend, a starting adapter or examples that this stage cannot train with."""
        if not self.context.backend().local:
            raise InputError("This backend can evaluate but not train. Pick another with --backend.")
        start = self.options.start
        if start is not None and start != "base" and start not in run.planned_adapters(before=name):
            self._tuned = TunedModel.open(start, self.context)
            self._system_prompt = self._tuned.prompt_for(self.examples(run.job, "train"), training=True)
        self.gather(run)
        if self.options.validate_every:
            backend = self.context.backend()
            if isinstance(backend, StageRunner) and not getattr(backend, "validates", False):
                raise InputError("This backend does not validate as it trains. Leave validate_every out.")
            self.gather(run, "validation")

    def run(self, run: Run, name: str) -> StageResult:
        """Train the adapter, and save it in the stage's folder."""
        examples, rows = self.gather(run)
        start, prompt = self._start(run.find_adapter(self.options.start)), self._system_prompt
        options = self.fitted_options(run, name)
        if start:
            options.rank, options.alpha = start.rank, start.alpha
        run.record.config.stage(name).options.update(options.model_dump(mode="json", by_alias=True))
        run.save()
        training = Training(name, self.name, options, run, examples, rows, start, prompt)
        training.constraint = self._constraint(run.job, examples)
        if self.options.validate_every:
            training.validation_examples, training.validation_rows = self.gather(run, "validation")
        report_memory(training)
        backend = self.context.backend()
        if isinstance(backend, StageRunner):
            adapter = backend.run_stage(training)
        else:
            model = self.context.load_model()
            if not isinstance(model, LocalModel):
                raise InputError("This backend can evaluate but not train. Pick another with --backend.")
            if problem := self.context.shared(("end token", model.name), lambda: end_token_problem(model)):
                log.warning(problem)
            adapter = train(training, model, self.method(training, model))
        folder = training.folder / "adapter"
        save_adapter(training.described(adapter), folder)
        details = {"steps": len(training.history), "examples": len(examples)}
        if best := best_step(training.validations):
            details["best_step"] = best
        if all(line.get("tied") == 1 for line in training.history):
            log.warning(
                f"No learning signal in '{name}': the episodes of every group got the same reward. "
                "Raise the temperature or the group size, use harder or easier examples, or check the reward."
            )
            return StageResult("no_signal", adapter=folder, details=details)
        return StageResult(adapter=folder, details=details)

    def _start(self, source: str | None) -> Adapter | None:
        if (adapter := TunedModel.open(source, self.context).adapter) is None:
            return None
        asked = {"rank": adapter.rank, "alpha": adapter.alpha}
        for key in asked.keys() & self.options.model_fields_set:
            if getattr(self.options, key) not in (None, asked[key]):
                log.warning(f"The {key} stays {asked[key]:g}, as in the adapter that training starts from.")
        return adapter

    def _constraint(self, job: Job, examples: Sequence[Example]) -> ConstraintSetting:
        """An adapter that goes on with other rows keeps the labels that it knew, and gains the new ones."""
        known = self._tuned.constraint
        if known is None or job.settings.constraint != "auto":
            return known
        derived = settled("auto", job.task, examples)
        if isinstance(known, Choices) and isinstance(derived, Choices):
            return Choices([*known.labels, *derived.labels])
        return known if derived == "auto" and not job.settings.rewards else derived


def begin_method(training: Training, model: LocalModel) -> Method[Any]:
    """The stage's method, for a `StageRunner` that wants the same batches and losses as the local loop."""
    return cast(TrainStage[Any], training.run.stages[training.name]).method(training, model)
