"""SFT for the encoder student: its rows, its first head and its settings. The loop is that of any method."""

import logging
import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, cast

import numpy as np

from tunewright.adapters.adapter import HEAD_BIAS, HEAD_WEIGHT, Adapter
from tunewright.adapters.models import find_model
from tunewright.base.arrays import Floats
from tunewright.base.episodes import Example, Split
from tunewright.base.errors import InputError
from tunewright.base.related import related_keys
from tunewright.base.seeds import derive_seed
from tunewright.chat.encoder import MOST_CHARACTERS, EncoderModel, label_words, prompt_text
from tunewright.chat.local import LocalModel
from tunewright.compute.encoder import LabelledRow
from tunewright.compute.policy import Row
from tunewright.host.context import Context
from tunewright.records.adapter import AdapterRecord, Head
from tunewright.run.run import Run
from tunewright.train.loop import train
from tunewright.train.method import Batch
from tunewright.train.options import SftOptions
from tunewright.train.sft import Sft, SftStage
from tunewright.train.stage import Gathered, TrainStage
from tunewright.train.training import Training, epoch_order
from tunewright.train.unlabelled import guess_labels, read_unlabelled
from tunewright.tuned.head import Answers, read_answers

log = logging.getLogger(__name__)

SETTINGS = {"batch_size": 32, "lr": 2e-3, "warmup": 0.1}
EPOCHS, FEWEST_STEPS = {"label": 4, "score": 4, "labels": 12}, 150
DROPOUT = 0.1  # the share of a row's tokens that a step leaves out
GUESSED_EPOCHS = 1.5
ROWS_FOR_A_MEAN = 30  # of each label, whose vectors start the head


@dataclass
class EncoderTraining(Training):
    answers: Answers = field(kw_only=True)
    unlabelled: Sequence[Example] = ()

    @cached_property
    def model(self) -> EncoderModel:
        return cast(EncoderModel, self.job.context.load_model())

    @cached_property
    def named(self) -> list[Example]:
        """The examples, and each label's name as one more."""
        head = self.answers.head
        names = {label: label_words(label) for label in head.labels if head.shape != "score"}
        worded = {label: words for label, words in names.items() if len(words) > 2 and not words.isdigit()}
        added = [
            Example(f"\0{label}", [{"role": "user", "content": worded[label]}], label) for label in worded
        ]
        return [*self.examples, *self._with_rows(added)]

    @cached_property
    def guessed(self) -> list[Example]:
        """The unlabelled examples that are trained on, each with the label that it is guessed to have."""
        if not self.unlabelled:
            return []
        rows = [cast(LabelledRow, self.rows[example.id][0]) for example in self.named]
        policy, labels = self.model.policy, np.array([row.expected.argmax() for row in rows])
        tokens = policy.tokenize([prompt_text(example.messages) for example in self.unlabelled])
        vectors = policy.read([*(row.tokens for row in rows), *tokens], None)[1]
        guesses, names = guess_labels(vectors, labels, len(self.examples)), self.answers.head.labels
        return self._with_rows([replace(self.unlabelled[at], target=names[guesses[at]]) for at in guesses])

    @cached_property
    def pool(self) -> list[Example]:
        return [*self.named, *self.guessed]

    def _with_rows(self, examples: list[Example]) -> list[Example]:
        labels = np.array(self.answers.head.labels)
        tokens = self.model.policy.tokenize([prompt_text(example.messages) for example in examples])
        self.rows = dict(self.rows) | {
            example.id: [LabelledRow(each, [0], expected=(labels == example.target).astype(np.float32))]
            for example, each in zip(examples, tokens, strict=True)
        }
        return examples

    @property
    def steps(self) -> int:
        options = self.options
        if options.epochs:
            return math.ceil(options.epochs * math.ceil(len(self.pool) / options.batch_size))
        seen = EPOCHS[self.answers.head.shape] * len(self.named) + GUESSED_EPOCHS * len(self.guessed)
        return options.steps or max(math.ceil(seen / options.batch_size), FEWEST_STEPS)

    @property
    def did_only_harm(self) -> bool:
        """A new head has learned from the rows before the first step."""
        return self.start is not None and super().did_only_harm

    def first_adapter(self, shapes: Mapping[str, tuple[int, int]]) -> Adapter:
        """With a head that starts at the mean of each label's rows. Labels that it has learned stay."""
        adapter, head = super().first_adapter(shapes), self.answers.head
        pool = epoch_order(self.named, self.seed)
        rows = [cast(LabelledRow, self.rows[example.id][0]) for example in pool]
        expected = np.stack([row.expected for row in rows])
        used = np.flatnonzero(((expected > 0) & ((expected > 0).cumsum(0) <= ROWS_FOR_A_MEAN)).any(1))
        if self.start:
            self.model.policy.add_adapter("<start>", self.start)
        vectors = self.model.policy.read([rows[at].tokens for at in used], "<start>" if self.start else None)[
            1
        ]
        weights = {HEAD_WEIGHT: _unit(expected[used].T @ vectors)}
        if head.shape == "labels":
            weights[HEAD_WEIGHT] = 0.3 * _unit(weights[HEAD_WEIGHT] - _unit(vectors.mean(0)))
            weights[HEAD_BIAS] = np.log((expected.sum(0) + 1) / (len(rows) + 1 - expected.sum(0)))
        for key in weights.keys() & adapter.weights.keys():
            weights[key][: len(adapter.weights[key])] = adapter.weights[key]
        return replace(adapter, weights={**adapter.weights, **weights}, record=self._record)

    @cached_property
    def _record(self) -> AdapterRecord:
        record, window = super()._record, find_model(self.job.context.pinned_model()).window
        record.student, record.head = "encoder", self.answers.head.model_copy(update={"window": window})
        if self.start is None:  # such a training can be repeated on folds
            record.train["from"] = "base"
        return record

    @cached_property
    def _seen(self) -> dict[str, Any]:
        """No later evaluation or calibration may count the unlabelled rows that it learned from."""
        seen = super()._seen
        return seen | {"trained_keys": seen["trained_keys"] | related_keys(self.guessed)}


class EncoderSft(Sft):
    training: EncoderTraining

    def batch(self, step: int) -> Batch:
        examples = self.training.batch(step, self.training.pool)
        rows = [self.training.rows[example.id][0] for example in examples]
        if self.training.answers.head.shape == "label":  # elsewhere a single word may be a part of the answer
            draw = random.Random(derive_seed(self.training.seed, "dropout", step))
            kept = ([token for token in row.tokens if draw.random() >= DROPOUT] for row in rows)
            rows = [replace(row, tokens=tokens or row.tokens) for row, tokens in zip(rows, kept, strict=True)]
        return self.prepare([rows])


class EncoderStage(TrainStage[SftOptions]):
    name, method = "sft", EncoderSft
    _start_head: Head | None = None
    _read: Answers | None = None
    _unlabelled: Sequence[Example] = ()

    def check(self, run: Run, name: str) -> None:
        super().check(run, name)
        if source := self.options.unlabelled:
            if (shape := self._answers(run).head.shape) != "label":
                raise InputError(f"--unlabelled needs one label a row, not the shape {shape}. Leave it out.")
            self._unlabelled = read_unlabelled(run.job, source)

    def gather(self, run: Run, split: Split = "train") -> Gathered:
        if split not in self._gathered:
            given = self.sample(run.job, split)
            examples = [each for each in given if len(prompt_text(each.messages)) <= MOST_CHARACTERS]
            if dropped := len(given) - len(examples):
                said = f"{dropped:,} {split} rows have over {MOST_CHARACTERS:,} characters"
                if 2 * dropped > len(given) and split == "train":
                    raise InputError(f"{said}. Shorten them.")
                log.warning(f"{said}, and are left out.")
            expected = self._answers(run).expected(examples)
            texts = [prompt_text(example.messages) for example in examples]
            tokens = cast(EncoderModel, self.context.load_model()).policy.tokenize(texts)
            rows: dict[str, list[Row]] = {
                example.id: [LabelledRow(each, [0], expected=right)]
                for example, each, right in zip(examples, tokens, expected, strict=True)
            }
            self._gathered[split] = examples, rows
        return self._gathered[split]

    def fitted_options(self, run: Run, name: str) -> SftOptions:
        if (entry := run.record.stage(name)).chosen is None:
            entry.chosen = {key: value for key, value in SETTINGS.items() if key not in entry.given}
        return self.options.model_copy(update=entry.chosen)

    def plan(self, run: Run, name: str, start: Adapter | None = None) -> EncoderTraining:
        self._start_head, self._gathered, self._read = start.record.head if start else None, {}, None
        planned = super().plan(run, name, start)
        values = {each.name: getattr(planned, each.name) for each in fields(planned) if each.init}
        return EncoderTraining(**values, answers=self._answers(run), unlabelled=self._unlabelled)

    def _train(self, training: Training) -> Adapter:
        assert isinstance(training, EncoderTraining)
        log.info(f"{training.name}: {len(training.examples):,} examples in {training.steps:,} steps.")
        window = find_model(self.context.pinned_model()).window
        if long := sum(len(row.tokens) + 2 > window for [row] in training.rows.values()):
            log.info(f"{long:,} examples have over {window:,} tokens, and are read whole in several windows.")
        model = cast(LocalModel, training.model)  # the loop and SFT use only its policy
        adapter = train(training, model, self.method(training, model))
        if training.best_step == 0 and not training.start:
            log.info(f"{training.name}: the first head did best on the validation rows, and is the one kept.")
            return training.first_adapter(training.model.policy.linear_shapes())
        return adapter

    def _is_outdone(self, training: Training) -> bool:
        return False  # two heads may have other labels, so their losses do not compare

    def _answers(self, run: Run) -> Answers:
        self._read = self._read or read_answers(run.job.task, self.sample(run.job, "train"), self._start_head)
        return self._read


def sft_stage(options: SftOptions, context: Context) -> TrainStage[SftOptions]:
    """The stage `sft` for the base model's kind."""
    return (EncoderStage if context.is_encoder() else SftStage)(options, context)


def _unit(vectors: Floats) -> Floats:
    return np.asarray(vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-9), np.float32)
