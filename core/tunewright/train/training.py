"""One training stage, resolved: all that the loop, or a backend that takes the stage over, needs."""

import hashlib
import json
import math
import random
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from tunewright.adapters.adapter import Adapter, new_adapter
from tunewright.adapters.checks import check_fit
from tunewright.adapters.models import base_record
from tunewright.base.episodes import Example
from tunewright.base.errors import InputError, RunError
from tunewright.base.journal import Journal
from tunewright.base.related import related_keys
from tunewright.base.seeds import derive_seed
from tunewright.chat.chat import system_texts
from tunewright.chat.constraints import ConstraintSetting, write_constraint
from tunewright.compute.policy import Adam, Row
from tunewright.compute.world import World
from tunewright.host.job import Job
from tunewright.records.adapter import AdapterRecord
from tunewright.run.run import Run
from tunewright.train.options import TrainOptions
from tunewright.train.selection import COLLAPSE, beats, best_step, has_gained
from tunewright.tuned.interface import has_fixed_prompt, poses_requests

Line = dict[str, Any]
METRICS, VALIDATIONS, SAMPLES = "metrics.jsonl", "validation.jsonl", "samples.jsonl"

OTHER_MEDIA = re.compile("vision|visual|audio|multi_modal")  # layers that no text passes through
VALIDATIONS_AFTER_START, FEWEST_STEPS_BETWEEN = 4, 10
RATE_DIVISOR = 5  # after each divergence


class Diverged(RunError):
    """Raised when training has gone astray. The weights may be damaged already, so they are not saved."""

    def __init__(self, cause: str, last_sound_step: float = math.inf) -> None:
        super().__init__(f"{cause} Train again with a lower --lr, anew or --from a checkpoint.")
        self.cause = cause
        self.last_sound_step = last_sound_step


@dataclass
class Training:
    """One training stage's schedule and log: each step's examples and rate, and the steps taken so far."""

    name: str
    method: str
    options: TrainOptions
    run: Run
    examples: Sequence[Example]
    rows: Mapping[str, Sequence[Row]]  # SFT and DPO: by example id. DPO's have the advantage 1 or -1
    start: Adapter | None  # None starts from the base model
    system_prompt: str | None
    validation_examples: Sequence[Example] = ()
    validation_rows: Mapping[str, Sequence[Row]] = field(default_factory=dict)
    constraint: ConstraintSetting = None  # what the adapter is to answer under
    history: list[Line] = field(init=False)  # a line for each step; on resuming, those logged before the stop
    validations: list[Line] = field(init=False)
    divergences: list[int] = field(default_factory=list, init=False)  # the steps that it went back from
    _order: tuple[Sequence[Example], int, list[Example]] | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        self.history, self.validations = (
            [line for line in self._journal(name).read() if line["stage"] == self.name]
            for name in (METRICS, VALIDATIONS)
        )

    @property
    def job(self) -> Job:
        """The task, examples and rewards of the run."""
        return self.run.job

    @property
    def world(self) -> World:
        """The group of processes that share the training."""
        return self.run.world

    @property
    def folder(self) -> Path:
        """The folder for this stage's own files."""
        return self.run.stage_folder(self.name)

    @cached_property
    def digest(self) -> str:
        """A hash of the examples, in their order."""
        digest = hashlib.sha256()
        for example in self.examples:
            target = json.dumps(example.target, sort_keys=True, default=lambda value: type(value).__name__)
            digest.update(f"{example.fingerprint()}{target}".encode())
        return digest.hexdigest()

    @property
    def seed(self) -> int:
        """The run's random seed."""
        return self.job.settings.seed

    @property
    def steps(self) -> int:
        """The total number of steps, as given or as it follows from the epochs."""
        per_epoch = math.ceil(len(self.examples) / self.options.batch_size)
        return self.options.steps or math.ceil((self.options.epochs or 1) * per_epoch)

    @property
    def lr(self) -> float:
        """The peak learning rate, which each divergence lowers."""
        return float(self.options.lr / RATE_DIVISOR ** len(self.divergences))

    @property
    def best_step(self) -> int | None:
        """The validated step to keep, or None if there is none."""
        return best_step(self.validations, allow_for_noise=self.options.safeguard)

    @property
    def best_validation(self) -> Line | None:
        """The validation of the step to keep."""
        step = self.best_step
        return next((line for line in self.validations if line["step"] == step), None)

    @property
    def did_only_harm(self) -> bool:
        """Whether it went clearly below its start, and never clearly above it."""
        if not (self.options.safeguard and self.validations):
            return False
        if self.start and self.steps < FEWEST_STEPS_BETWEEN and not self.divergences:
            # A fresh optimiser's first steps unsettle a trained adapter, so a short trial gets more room.
            return self.best_step == 0 and beats(self.validations[0], self.validations[-1], COLLAPSE)
        return self.best_step == 0 or (bool(self.divergences) and not has_gained(self.validations))

    @property
    def had_no_signal(self) -> bool:
        """Whether no step had a gradient, or none but that of a penalty."""
        return all(line.get("tied") == 1 or line.get("grad_norm") == 0 for line in self.history)

    def validates_after(self, steps: int) -> bool:
        """Whether a validation is due after this many steps."""
        times = min(max(self.steps // FEWEST_STEPS_BETWEEN, 1), VALIDATIONS_AFTER_START)
        every = self.options.validate_every or math.ceil(self.steps / times)
        is_due = (steps % every == 0 or steps == self.steps) if steps else self.options.safeguard
        return is_due and bool(self.validation_examples)

    def first_adapter(self, shapes: Mapping[str, tuple[int, int]]) -> Adapter:
        """The adapter that the stage starts from, for a model with these linear layers."""
        options, model = self.options, self.job.context.model_name()
        if self.start is None:
            shapes = {path: shape for path, shape in shapes.items() if not OTHER_MEDIA.search(path)}
            return new_adapter(shapes, options.rank, options.alpha or 2 * options.rank, self.seed, model)
        check_fit(self.start, shapes, f"that '{self.name}' starts from")
        return self.start

    def batch(self, step: int, pool: Sequence[Example] | None = None) -> list[Example]:
        """The examples of a step, counted from 0. An epoch's last batch may be short."""
        pool = pool or self.examples
        size = self.options.batch_size
        epoch, index = divmod(step, math.ceil(len(pool) / size))
        if self._order is None or self._order[0] is not pool or self._order[1] != epoch:
            self._order = pool, epoch, epoch_order(pool, derive_seed(self.seed, self.method, epoch))
        return self._order[2][index * size : (index + 1) * size]

    def adam(self, step: int) -> Adam:
        """Return the optimiser settings of a step.

        The rate warms up and decays linearly, and is never zero.
        """
        options = self.options
        warmup = math.ceil(options.warmup * self.steps)
        share = (step + 1) / warmup if step < warmup else (self.steps - step) / (self.steps - warmup)
        return Adam(self.lr * share, weight_decay=options.weight_decay, max_grad_norm=options.max_grad_norm)

    def log(self, metrics: Mapping[str, Any]) -> None:
        """Record a finished step: at least `seconds` and `loss`; for RL also `reward` and `tied`."""
        line = {"stage": self.name, "step": len(self.history) + 1, **metrics}
        self.history.append(line)
        self._journal(METRICS).append(line)
        self.run.trackers.log(line)

    def latest_figure(self) -> str:
        """The reward or the loss of the latest step, for a progress bar."""
        shown = "reward" if "reward" in self.history[-1] else "loss"
        return f"{shown} {self.history[-1][shown]:.3f}"

    def log_validation(self, metrics: Mapping[str, Any]) -> None:
        """Record the metrics of a validation after the latest step."""
        line = {"stage": self.name, "step": len(self.history), **metrics}
        self.validations.append(line)
        self._journal(VALIDATIONS).append(line)
        self.run.trackers.log(line, "validation_")

    def log_samples(self, episodes: Mapping[str, Any]) -> None:
        """Record some episodes, by name and as JSON values, of the step that is under way."""
        self._journal(SAMPLES).append({"stage": self.name, "step": len(self.history) + 1, **episodes})

    def rewind(self, history: Sequence[Line], validations: Sequence[Line] = ()) -> None:
        """Go back to where a checkpoint was saved, on disk too."""
        self.history, self.validations = list(history), list(validations)
        for name, lines in ((METRICS, history), (VALIDATIONS, validations)):
            journal = self._journal(name)
            if lines or journal.path.exists():
                journal.replace([*(line for line in journal.read() if line["stage"] != self.name), *lines])
        if (samples := self._journal(SAMPLES)).path.exists():
            samples.replace(
                [s for s in samples.read() if s["stage"] != self.name or s["step"] <= len(history)]
            )

    def described(self, adapter: Adapter) -> Adapter:
        """Return the adapter with the record of how it was trained."""
        model, train = self.job.context.model_name(), self._record.train | {"lr": self.lr}
        # In a healthy run the validation rows change nothing, so a threshold may still be certified on them.
        selected = bool(self.validations and (self.divergences or self.best_step != len(self.history)))
        selected = selected or bool(self.start and self.start.record.selected)
        record = self._record.model_copy(update={"train": train, "selected": selected})
        # Where a service stores a copy. That holds only while the weights are those of the copy.
        if (hosted := adapter.record.hosted) and hosted.get("adapter") == adapter.digest():
            record = record.model_copy(update={"hosted": hosted})
        start = self.job.context.template_defaults.start
        tokenizer = start.tokenizer if start else None
        return replace(adapter, base_model=model, record=record, tokenizer=tokenizer, **self._seen)

    @cached_property
    def _record(self) -> AdapterRecord:
        context = self.job.context
        template = None if context.is_encoder() else context.template()
        openings = {next(iter(system_texts(e.messages[:1])), None) for e in self.examples}
        rows = list(self.examples)
        with suppress(InputError):  # in a small file, only the test rows may show that the prompt varies
            rows += self.job.examples("test") if self.job.settings.data else []
        layout, tools = getattr(self.job.task, "input_format", None), rows[0].tools if rows else ()
        start = self.start
        return AdapterRecord(
            system_prompt=self.system_prompt or (openings.pop() if len(openings) == 1 else None),
            fixed_system_prompt=has_fixed_prompt(rows, self.system_prompt),
            tools=list(map(dict, tools)) if tools and all(row.tools == tools for row in rows) else None,
            posed_by_task=poses_requests(self.job.task),
            max_tokens=self.job.task.max_tokens,
            constraint=write_constraint(self.constraint),
            chat_template=template.source if template else None,
            template_arguments=template.arguments if template else {},
            inputs=layout().to_json() if layout else None,
            shape={"name": shape.name, "learned": shape.learned} if (shape := self.job.task.shape) else None,
            settings=self.job.resolved_settings() | {"system_prompt": self.system_prompt},
            method=self.method,
            train=self.options.model_dump(mode="json", by_alias=True),
            has_unlisted_rows=bool(start and (start.record.has_unlisted_rows or not start.trained_rows)),
            data_hashes=self.run.record.data_hashes,
            **base_record(context.pinned_model(), context.backend().describe()),
        )

    @cached_property
    def _seen(self) -> dict[str, Any]:
        rows = frozenset(example.fingerprint() for example in self.examples)
        keys = related_keys(self.examples)
        if self.start:
            rows, keys = rows | self.start.trained_rows, keys | self.start.trained_keys
        return {"trained_rows": rows, "trained_keys": keys}

    def _journal(self, name: str) -> Journal:
        return Journal(self.run.folder / name)


def epoch_order(examples: Sequence[Example], seed: int) -> list[Example]:
    """Shuffle the examples, with each label spread evenly. If all targets differ, it is a plain shuffle.

    A batch with too many of one label pulls the model towards that label whatever the prompt, and that noise
    drowns the gradient that tells the labels apart.
    """
    draw, by_label = random.Random(seed), defaultdict(list)
    for example in draw.sample(examples, len(examples)):
        by_label[example.target if isinstance(example.target, str) else None].append(example)
    placed = []
    for alike in by_label.values():
        offset = draw.random()
        placed += [((index + offset) / len(alike), example) for index, example in enumerate(alike)]
    return [example for _, example in sorted(placed, key=lambda pair: pair[0])]
