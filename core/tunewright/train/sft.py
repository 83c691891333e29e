"""Supervised fine-tuning on assistant turns and their end-of-turn tokens."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Literal

import numpy as np

from tunewright.base.arrays import Floats
from tunewright.base.episodes import Example, Split
from tunewright.base.errors import InputError
from tunewright.base.seeds import seeded_sample
from tunewright.chat.constraints import Constraint, JsonSchema
from tunewright.chat.guides import Guides
from tunewright.chat.quotes import for_messages
from tunewright.compute.policy import Row
from tunewright.host.job import Job
from tunewright.run.episodes import EPISODES, best_episodes, episodes_file
from tunewright.run.run import Run
from tunewright.train.defaults import fitting_options, fitting_rate, report_rate
from tunewright.train.encoding import Draft, RowEncoder, weighted_rows
from tunewright.train.losses import CrossEntropy
from tunewright.train.method import Batch, Method
from tunewright.train.options import SftOptions
from tunewright.train.stage import Gathered, TrainStage

log = logging.getLogger(__name__)
TARGETS_CHECKED, DERIVED_CHECKED = 200, 20
IN_DOUBT = (0.2, 0.8)  # a token's probability


class Sft(Method[SftOptions]):
    def prepare(self, rows: Sequence[Sequence[Row]]) -> Batch:
        # Sorted, so that rows with a common prefix fall into one micro-batch.
        group = sorted((row for example in rows for row in example), key=lambda row: list(row.tokens))
        tokens = sum(len(row.targets) for row in group)
        return Batch(
            [[replace(row, weight=row.weight / tokens) for row in group]], CrossEntropy(), {"tokens": tokens}
        )

    def score(self, loss: float, logprobs: Sequence[Floats]) -> float:
        """Minus the number of wrong tokens, which for a label follows the accuracy.

        A token counts in part if it is in doubt. Being more or less sure of a right one changes nothing.
        """
        return -float(np.interp(np.exp(np.concatenate(logprobs)), IN_DOUBT, (1, 0)).sum())


class SftStage(TrainStage[SftOptions]):
    name, method = "sft", Sft

    def check(self, run: Run, name: str) -> None:
        if self.options.episodes is not None:
            episodes_file(run, name, self.options.episodes)
        super().check(run, name)
        if self.options.safeguard and (given := self._tuned.constraint) is not None:
            self._check_targets(run.job, "auto" if run.job.settings.constraint == "auto" else given)

    def _check_targets(self, job: Job, given: Constraint | Literal["auto"]) -> None:
        """A derived schema is compiled for each row if it quotes, and then bars a few rows by design."""
        guides, barred = Guides(self.context.template()), []
        examples = job.examples("train", DERIVED_CHECKED if given == "auto" else TARGETS_CHECKED)
        for example in examples:
            held = for_messages(job.task.constraint(example) if given == "auto" else given, example.messages)
            checked = held if given != "auto" or isinstance(held, JsonSchema) else None
            if checked and (shown := job.task.demonstration(example)):
                replies = [str(message.get("content") or "") for message in shown.messages[-1:]]
                barred += [reply for reply in replies if not guides.allows(checked, reply)]
        if len(barred) > (len(examples) / 4 if given == "auto" else 0):
            raise InputError(
                f"The constraint rules out {len(barred)} of {len(examples)} sampled targets, such as "
                f"{barred[0][:100]!r}. Widen it, list a schema's keys in the targets' order, or add "
                "--constraint none."
            )

    def fit_options(self, examples: Sequence[Example]) -> SftOptions:
        options = self.options
        fitting = fitting_options(examples, options.epochs)
        given = options.model_dump(exclude_unset=True, exclude_none=True)
        # A number of steps was chosen with the plain batch size and rank in mind.
        chosen = {key: value for key, value in fitting.items() if key not in given and not options.steps}
        if chosen:
            listed = ", ".join(f"{key} {value:g}" for key, value in chosen.items())
            log.info(f"Chosen to fit the training rows: {listed}.")
        if not options.has_rate and (rate := fitting_rate(options.lr, self.context)) != options.lr:
            report_rate(rate, self.context)
            chosen["lr"] = rate
        return options.model_copy(update=chosen)

    def can_validate(self) -> bool:
        """A stage that imitates episodes does not learn the validation rows' answers."""
        return self.options.episodes is None

    def _draft(self, job: Job, example: Example) -> list[Row] | Draft:
        demonstration = job.task.demonstration(example)
        return Draft((demonstration,), partial(self.encode, demonstration)) if demonstration else []

    def gather(self, run: Run, split: Split = "train") -> Gathered:
        options = self.options
        if options.episodes is None or split != "train" or split in self._gathered:
            return super().gather(run, split)
        if run.status(options.episodes) != "done":
            return [], {}  # the stages are being checked, and nothing has been played yet
        path, template = run.stage_folder(options.episodes) / EPISODES, self.context.template()
        best = seeded_sample(best_episodes(path, options.min_score), options.limit, run.job.settings.seed)
        shown = {example.id: demonstration for example, demonstration in best}
        encoder = RowEncoder(
            lambda e: weighted_rows(template, shown[e.id]), bool, "reply", "Check the rollout."
        )
        self._gathered[split] = self._encode_all(encoder, [example for example, _ in best], split)
        return self._gathered[split]
