"""What the training stages share: where they start, who runs them, and what they save."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, ClassVar, Generic, Protocol, cast, runtime_checkable

from tunewright.adapters.adapter import Adapter
from tunewright.adapters.models import find_model
from tunewright.adapters.store import save_adapter
from tunewright.base.episodes import Demonstration, Example, Split
from tunewright.base.errors import InputError
from tunewright.base.process import collector_paused
from tunewright.base.seeds import seeded_sample
from tunewright.chat.constraints import Choices, ConstraintSetting, either
from tunewright.chat.local import LocalModel
from tunewright.compute.policy import Row, State
from tunewright.host.context import Context
from tunewright.host.job import Job
from tunewright.run.run import Outcome, Run, StageResult
from tunewright.train.confidence import with_confidence
from tunewright.train.defaults import MOST_VALIDATED, report_rate, scaled_rate, validation_size
from tunewright.train.encoding import Draft, RowEncoder, weighted_rows
from tunewright.train.estimate import report_memory, tokens_that_fit
from tunewright.train.loop import train
from tunewright.train.method import Method, OptionsT
from tunewright.train.selection import beats
from tunewright.train.training import Training
from tunewright.train.trials import end_token_problem
from tunewright.tuned.interface import settled
from tunewright.tuned.model import TunedModel

log = logging.getLogger(__name__)
CANNOT_TRAIN = "This backend can evaluate but not train. Pick another with --backend."
Gathered = tuple[Sequence[Example], Mapping[str, Sequence[Row]]]


@runtime_checkable
class StageRunner(Protocol):
    """A backend that takes over whole training stages."""

    def run_stage(self, training: Training) -> Adapter:
        """Train, and return the adapter to keep. `train.monitor.Monitor` validates and picks it."""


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

    def can_validate(self) -> bool:
        """Whether the validation examples show how well the stage does."""
        return self.method.prepare is not Method.prepare or self.method.validate is not Method.validate

    def examples_in_a_step(self, options: OptionsT) -> int:
        """How many examples or episodes a step works on, which sets how many are validated."""
        return options.batch_size

    def fitted_options(self, run: Run, name: str) -> OptionsT:
        """The options with what `fit_options` chose. A resumed stage keeps its earlier choice."""
        entry = run.record.stage(name)
        if entry.chosen is None:
            fitted = self.fit_options(self.gather(run)[0])
            if fitted.scaled_lr and "lr" not in fitted.model_fields_set:
                fitted = fitted.model_copy(update={"lr": scaled_rate(fitted.scaled_lr, self.context)})
                report_rate(fitted.lr, self.context)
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
        limit = self.options.limit if split == "train" else self.options.validation_limit or MOST_VALIDATED
        return seeded_sample(self.examples(job, split), limit, job.settings.seed)

    def gather(self, run: Run, split: Split = "train") -> Gathered:
        """The examples of a split and, where they are known beforehand, their rows."""
        if split not in self._gathered:
            encoder = RowEncoder(partial(self._draft, run.job), self.usable, self.lacking, self.remedy)
            with collector_paused():
                self._gathered[split] = self._encode_all(encoder, self.sample(run.job, split), split)
        return self._gathered[split]

    def _draft(self, job: Job, example: Example) -> list[Row] | Draft:
        """`rows` or, where a stage knows what they will hold, a draft that is tokenised when it is used."""
        return self.rows(job, example)

    def _encode_all(self, encoder: RowEncoder, examples: Sequence[Example], split: Split) -> Gathered:
        rows = encoder.encode(examples, self.context.template().context_length, self.options, split)
        return [example for example in examples if example.id in rows], rows

    def check(self, run: Run, name: str) -> None:
        """Refuse a backend, a starting adapter or examples that this stage cannot train with."""
        if not self.context.backend().local:
            raise InputError(CANNOT_TRAIN)
        start = self.options.start
        if start is not None and start != "base" and start not in run.planned_adapters(before=name):
            self._tuned = TunedModel.open(start, self.context)
            self._system_prompt = self._tuned.prompt_for(self.examples(run.job, "train"), training=True)
        self.gather(run)
        if self.options.validate_every:
            self.gather(run, "validation")

    def plan(self, run: Run, name: str, start: Adapter | None = None) -> Training:
        """The stage's examples, options and validation examples, for training or for a forecast."""
        (examples, rows), options = self.gather(run), self.fitted_options(run, name)
        training = Training(name, self.name, options, run, examples, rows, start, self._system_prompt)
        if options.validate_every or (options.safeguard and self.can_validate()):
            # A task need not have validation examples, nor know that split.
            with suppress(InputError, LookupError, NotImplementedError):
                self._add_validation(training, options)
        return training

    def _add_validation(self, training: Training, options: OptionsT) -> None:
        examples, rows = self.gather(training.run, "validation")
        if options.safeguard and training.start:  # no later step could match it on rows that it was taught
            examples = [example for example in examples if not training.start.has_seen(example)]
        if not (options.validate_every or options.validation_limit):
            size = validation_size(training.steps * self.examples_in_a_step(options))
            examples = seeded_sample(examples, size, training.seed)
        training.validation_examples = examples
        training.validation_rows = {
            example.id: rows[example.id] for example in examples if example.id in rows
        }

    def run(self, run: Run, name: str) -> StageResult:
        """Train the adapter, and save it in the stage's folder."""
        training = self.plan(run, name, self._start(run.find_adapter(self.options.start)))
        options = training.options
        if training.start:
            options.rank, options.alpha = training.start.rank, training.start.alpha
        run.record.config.stage(name).options.update(options.model_dump(mode="json", by_alias=True))
        run.save()
        training.constraint = self._constraint(run.job, training.examples)
        return self._result(training, self._train(training))

    def _train(self, training: Training) -> Adapter:
        report_memory(training)
        backend = self.context.backend()
        if isinstance(backend, StageRunner):
            return backend.run_stage(training)
        model = _local_model(training)
        return train(training, model, self.method(training, model))

    def _result(self, training: Training, adapter: Adapter) -> StageResult:
        """Save what the stage keeps. The run fails with its last training stage, if none did any good."""
        run, name, folder = training.run, training.name, training.folder / "adapter"
        details: dict[str, Any] = {"steps": len(training.history), "examples": len(training.examples)}
        if training.validations:
            details["best_step"] = training.best_step
        if training.divergences:
            details |= {"divergences": training.divergences, "lr": training.lr}
        status, problem = _outcome(training)
        others = {run.status(other) for other in run.planned_adapters() if other != name}
        if problem and training.options.safeguard and not others & {"done", "pending"}:
            return StageResult(status, details=details, failure=problem)
        if problem:
            log.warning(problem)
        if (kept := training.start if status == "worse" else adapter) is None:
            return StageResult(status, details=details)
        save_adapter(with_confidence(training, training.described(kept)), folder)
        is_outdone = status == "worse" or self._is_outdone(training)
        return StageResult(status, folder, details=details, is_outdone=is_outdone and bool(run.adapters()))

    def _is_outdone(self, training: Training) -> bool:
        """Whether the run's adapter so far is clearly better than that of a stage that started elsewhere."""
        run, earlier = training.run, training.run.find_adapter(None)
        if earlier is None or earlier == run.find_adapter(self.options.start):
            return False
        if not (training.options.safeguard and (kept := training.best_validation)):
            return False
        if is_outdone := beats(
            validate_adapter(training, TunedModel.open(earlier, self.context).adapter), kept
        ):
            log.info(f"{training.name}: {earlier} validates better, and stays the run's adapter.")
        return is_outdone

    def _start(self, source: str | None) -> Adapter | None:
        if (adapter := TunedModel.open(source, self.context).adapter) is None:
            return None
        asked = {"rank": adapter.rank, "alpha": adapter.alpha}
        for key in asked.keys() & self.options.model_fields_set:
            if getattr(self.options, key) not in (None, asked[key]):
                log.warning(f"The {key} stays {asked[key]:g}, as in the adapter that training starts from.")
        return adapter

    def _constraint(self, job: Job, examples: Sequence[Example]) -> ConstraintSetting:
        """An adapter that goes on with other rows keeps the replies that it knew, and gains the new ones."""
        known = self._tuned.constraint
        if known is None or job.settings.constraint != "auto":
            return known
        derived = settled("auto", job.task, examples)
        if both := either(known, derived):
            return both
        return known if derived == "auto" and not job.settings.rewards else derived


def begin_method(training: Training, model: LocalModel) -> Method[Any]:
    """The stage's method, for a `StageRunner` that wants the same batches and losses as the local loop."""
    return cast(TrainStage[Any], training.run.stages[training.name]).method(training, model)


def validate_adapter(training: Training, adapter: Adapter | None) -> Mapping[str, Any]:
    """Validate an adapter, or the stage's start, as the stage's method does."""
    model = _local_model(training)
    model.policy.set_state(State(adapter or training.first_adapter(model.policy.linear_shapes())))
    return begin_method(training, model).validate()


def _local_model(training: Training) -> LocalModel:
    """The base model, which must be able to learn to stop, unless a set of labels ends its replies."""
    context = training.job.context
    if not isinstance(model := context.load_model(), LocalModel):
        raise InputError(CANNOT_TRAIN)
    must_stop = training.options.safeguard and not isinstance(training.constraint, Choices)
    if must_stop and (problem := context.shared(("end token", model.name), lambda: end_token_problem(model))):
        raise InputError(problem)
    return model


def _outcome(training: Training) -> tuple[Outcome, str | None]:
    """The status of a trained stage and, if it did no good, the cause and the remedy."""
    if training.had_no_signal:
        if "tied" not in training.history[0]:
            return "no_signal", f"No step of '{training.name}' had a gradient. Check its rows and its loss."
        return "no_signal", (
            f"No learning signal in '{training.name}': the episodes of every group got the same reward. "
            "Raise the temperature or the group size, use harder or easier examples, or check the reward."
        )
    if training.did_only_harm:
        return "worse", (
            f"'{training.name}' did only harm: on the validation rows it fell clearly below its start, and "
            "never clearly passed it. Its weights are not kept. Check its rows or its reward, or lower --lr."
        )
    return "done", None
