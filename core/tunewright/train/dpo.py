"""DPO: make each chosen reply likelier than the rejected one, relative to the starting adapter."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from tunewright.base.arrays import Floats
from tunewright.base.episodes import Demonstration, Example
from tunewright.base.text import fold_value
from tunewright.compute.policy import Row
from tunewright.host.job import Job
from tunewright.train.encoding import Draft
from tunewright.train.losses import PreferenceLoss
from tunewright.train.method import Batch, Method
from tunewright.train.options import DpoOptions
from tunewright.train.stage import TrainStage


class Dpo(Method[DpoOptions]):
    def prepare(self, rows: Sequence[Sequence[Row]]) -> Batch:
        pairs = [[replace(row, weight=1 / len(rows)) for row in pair] for pair in rows]
        groups = self.with_logprobs(pairs, "reference_logprobs", self.reference)
        tokens = sum(len(row.targets) for pair in pairs for row in pair)
        return Batch(groups, PreferenceLoss(self.options.beta), {"tokens": tokens})

    def score(self, loss: float, logprobs: Sequence[Floats]) -> float:
        """The probability that the chosen reply is preferred."""
        return math.exp(-loss)


class DpoStage(TrainStage[DpoOptions]):
    name, method = "dpo", Dpo
    lacking = "pair of different replies"
    remedy = "DPO needs rows with a `chosen` and a `rejected` reply; for other rows use --method sft."

    def rows(self, job: Job, example: Example) -> list[Row]:
        draft = self._draft(job, example)
        return draft.rows() if isinstance(draft, Draft) else draft

    def _draft(self, job: Job, example: Example) -> list[Row] | Draft:
        if (pair := job.task.preference(example)) is None:
            return []
        # Replies within the prompt are the same on both sides, and are not trained on.
        prompt = [{**m, "weight": 0} if m["role"] == "assistant" else m for m in pair.prompt]
        sides = [Demonstration([*prompt, *reply], pair.tools) for reply in (pair.chosen, pair.rejected)]
        # Only tokens show whether the chat template keeps a slight difference, such as one of spacing.
        chosen, rejected = (
            [fold_value(m.get("content")) for m in side[:1]] for side in (pair.chosen, pair.rejected)
        )
        return Draft(sides, partial(self._pair_rows, sides)) if chosen != rejected else self._pair_rows(sides)

    def _pair_rows(self, sides: Sequence[Demonstration]) -> list[Row]:
        return [
            replace(row, advantage=advantage)
            for advantage, side in zip((1.0, -1.0), sides, strict=True)
            for row in self.encode(side)
        ]

    def usable(self, rows: list[Row]) -> bool:
        chosen, rejected = ([row.tokens for row in rows if row.advantage == side] for side in (1, -1))
        return bool(chosen and rejected) and chosen != rejected
