"""The tokens that Tinker bills: forecast before a run, and counted and capped during it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from tunewright import Example, Row, RunError
from tunewright.chat.chat import with_system_prompt
from tunewright.records.record import Record
from tunewright.run.run import Run
from tunewright.train import TrainStage
from tunewright.train.checkpoints import Checkpointer
from tunewright.train.options import DpoOptions, GrpoOptions, SftOptions


class Usage(Record):
    """The tokens of each kind that a run has used."""

    remedy = "Delete it to count from zero."

    format_version: int = 1
    prefill: int
    sample: int
    train: int


class Meter:
    """Tokens are counted before they are sent, so neither a kill nor requests in flight can pass the cap."""

    def __init__(self, cap: int | None) -> None:
        self.cap = cap
        self.used = Usage(prefill=0, sample=0, train=0)
        self._path: Path | None = None

    @property
    def total(self) -> int:
        """The tokens of all kinds."""
        return self.used.prefill + self.used.sample + self.used.train

    def keep_in(self, path: Path) -> None:
        """Go on from the counts in a run's file, and write every change to it."""
        self._path = path
        if path.exists():
            self.used = Usage.read(path)

    def charge(self, prefill: int = 0, sample: int = 0, train: int = 0) -> None:
        """Count the most that a request can use, or refuse it. A negative count is a refund."""
        needed = prefill + sample + train
        if self.cap is not None and self.total + needed > self.cap:
            raise RunError(
                f"The next request to Tinker needs up to {needed:,} tokens, and {self.total:,} of the cap of "
                f"{self.cap:,} are used or set aside. Raise -o backend.token_cap. "
                "A run then goes on from its last checkpoint with --resume."
            )
        self.used.prefill += prefill
        self.used.sample += sample
        self.used.train += train
        if self._path:
            self.used.write(self._path)


@dataclass(frozen=True)
class Forecast:
    """A stage's tokens. Those of replies are a limit for one turn, as neither length nor turns are known."""

    certain: int = 0
    replies: int = 0
    unknown: str | None = None  # what comes on top, and cannot be worked out

    def __str__(self) -> str:
        parts = [f"{self.certain:,} tokens"] if self.certain else []
        parts += [f"up to {self.replies:,} tokens with one reply an episode"] if self.replies else []
        parts += [f"{self.unknown}, which cannot be counted beforehand"] if self.unknown else []
        return ", and ".join(parts) or "no tokens"


def forecast(run: Run, name: str, kind: str) -> Forecast:
    """What is left of a stage that has passed its checks."""
    stage: Any = run.stages[name]
    if isinstance(stage, TrainStage):
        return _training(run, name, stage)
    if kind in ("eval", "rollout"):
        options = stage.options
        examples = run.job.examples(options.split, options.limit)
        episodes = options.samples
        if kind == "eval":
            episodes *= 1 + len(options.adapters) + len(options.candidates) + len(run.planned_adapters(name))
        replies = episodes * sum(_reply_tokens(run, example, options.max_tokens) for example in examples)
        prompted = "prompted" in getattr(stage, "rival_names", ())
        return Forecast(replies=replies, unknown="those of the rival 'prompted'" if prompted else None)
    return Forecast() if kind in ("rank", "publish") else Forecast(unknown="any tokens that it samples")


def _training(run: Run, name: str, stage: TrainStage[Any]) -> Forecast:
    if not stage.gather(run)[0]:
        return Forecast(unknown="the tokens of the episodes that it imitates")
    training = stage.plan(run, name)
    options, rows, first = (
        training.options,
        training.rows,
        max(Checkpointer(training).checkpoints.steps(), default=0),
    )
    taught = [example for step in range(first, training.steps) for example in training.batch(step)]
    checked, checked_rows = training.validation_examples, training.validation_rows
    validations = sum(map(training.validates_after, range(first and first + 1, training.steps + 1)))
    if isinstance(options, GrpoOptions):
        by_id = {example.id: example for example in taught}
        reply = cache(lambda key: _reply_tokens(run, by_id[key], options.max_tokens))
        validated = sum(_reply_tokens(run, example, options.max_tokens) for example in checked)
        played = options.group_size * _grpo_passes(options) * sum(reply(example.id) for example in taught)
        return Forecast(replies=played + validations * validated)
    trained = [row for example in taught for row in rows.get(example.id, ())]
    validated_rows = validations * [row for each in checked_rows.values() for row in each]
    once = billed_tokens(trained) + billed_tokens(validated_rows)
    if isinstance(options, DpoOptions):
        # Training takes a second pass, and the reference model reads every row and samples one token.
        reference = sum(len(row.tokens) + 1 for row in trained + validated_rows)
        return Forecast(once + billed_tokens(trained) + reference)
    is_sft = isinstance(options, SftOptions)
    return Forecast(once, unknown=None if is_sft else "the further passes or samples of its method")


def _grpo_passes(options: GrpoOptions) -> int:
    """How often an episode is billed: sampled, scored for the KL penalty and the clipping, trained on."""
    scored = bool(options.beta) + (options.iterations > 1)
    return 1 + scored + options.iterations * (2 if scored else 1)


def _reply_tokens(run: Run, example: Example, max_tokens: int | None) -> int:
    messages, template = with_system_prompt(example.messages, run.system_prompt()), run.job.context.template()
    prompt = template.prompt(messages, example.tools)[0] if messages else []
    return len(prompt) + (max_tokens or run.job.task.max_tokens)


def billed_tokens(rows: Sequence[Row]) -> int:
    """The length of the rows' inputs, which end before their last targets."""
    return sum(row.targets[-1] for row in rows)
