"""KTO: make good replies likelier and bad ones less likely, relative to the starting adapter."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from pydantic import PositiveFloat

from tunewright import (
    TRAINABLE,
    Array,
    ArrayOps,
    Example,
    Group,
    Job,
    Plugin,
    Row,
    Split,
    TrainOptions,
    hookimpl,
)
from tunewright.train import Batch, Method, TrainStage

BAD = {"kto": "undesirable"}  # marks the examples whose reply is to be avoided


class KtoOptions(TrainOptions):
    lr: PositiveFloat = 5e-5
    """The peak learning rate."""
    beta: PositiveFloat = 0.1
    """How closely the adapter is held to the one that it starts from."""
    desirable_weight: PositiveFloat = 1.0
    """The weight of good replies in the loss."""
    undesirable_weight: PositiveFloat = 1.0
    """The weight of bad replies in the loss."""


@dataclass(frozen=True)
class KtoLoss:
    """A good row has the advantage 1, and a bad one -1."""

    beta: float
    kl: float  # what a reply must gain on the reference to count as preferred
    temperature: float = 1.0
    splits_groups: bool = True

    def __call__(self, ops: ArrayOps, group: Group, logprobs: Sequence[Array]) -> dict[str, Array]:
        loss: Array = 0.0
        for row, new in zip(group, logprobs, strict=True):
            gain = new.sum() - float(row.reference_logprobs.sum()) - self.kl
            loss = loss + row.weight * ops.exp(ops.log_sigmoid(-self.beta * row.advantage * gain))
        return {"loss": loss}


class Kto(Method[KtoOptions]):
    def prepare(self, rows: Sequence[Sequence[Row]]) -> Batch:
        options = self.options
        weights = {1: options.desirable_weight, -1: options.undesirable_weight}
        group = [replace(row, weight=weights[row.advantage] / len(rows)) for [row] in rows]
        groups = self.with_logprobs([group], "reference_logprobs", self.reference)
        kl = self.estimate_kl(group)
        return Batch(groups, KtoLoss(options.beta, kl), {"kl": kl})

    def estimate_kl(self, rows: Sequence[Row]) -> float:
        """How far the adapter has moved, measured on each prompt with its neighbour's reply."""
        if len(rows) < 2:
            return 0.0
        mismatched = []
        for row, other in zip(rows, [rows[-1], *rows[:-1]], strict=True):
            tokens = [*row.tokens[: row.targets[0]], *other.tokens[other.targets[0] :]]
            mismatched.append(Row(tokens, range(row.targets[0], len(tokens))))
        now, before = (self.logprobs([mismatched], adapter) for adapter in (TRAINABLE, self.reference))
        return max(fmean(new.sum() - old.sum() for new, old in zip(now, before, strict=True)), 0.0)


class KtoStage(TrainStage[KtoOptions]):
    name, method = "kto", Kto
    lacking, remedy = (
        "reply to learn from",
        "Give chats that end in a reply, each with a true or false `label`.",
    )

    def examples(self, job: Job, split: Split) -> Sequence[Example]:
        bad = [replace(example, slices=BAD) for example in job.task.counterexamples(split)]
        return [*job.examples(split), *bad]

    def rows(self, job: Job, example: Example) -> list[Row]:
        if (shown := job.task.demonstration(example)) is None or not shown.messages:
            return []
        *prompt, reply = shown.messages
        prompt = [
            {**message, "weight": 0} if message["role"] == "assistant" else message for message in prompt
        ]
        advantage = -1 if example.slices == BAD else 1
        return [
            replace(row, advantage=advantage)
            for row in self.encode(replace(shown, messages=[*prompt, reply]))
        ]


@hookimpl
def register_stages() -> list[Plugin]:
    return [Plugin("kto", KtoStage, KtoOptions, "Learn from replies that are marked good or bad.")]
