"""The head that fits a task's answers, and each answer as the probabilities that an encoder should give."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tunewright.base.arrays import Floats
from tunewright.base.episodes import Example
from tunewright.base.errors import InputError
from tunewright.chat.constraints import Choices
from tunewright.play.task import Task
from tunewright.records.adapter import Head
from tunewright.tuned.interface import settled

MOST_POINTS, POINTS = 12, 9  # a score with more values than the first is spread over the second
MOST_BEYOND = 0.05  # the share of new rows' scores that may lie outside a trained head's scale
NOT_FOR_ENCODERS = (
    "The answers are not a label, several labels or a score in one reply. Train with --student decoder."
)


@dataclass(frozen=True)
class Answers:
    head: Head
    task: Task

    def expected(self, examples: Sequence[Example]) -> Floats:
        """A row for each example, with the right probability of each of the head's labels."""
        labels = self.head.labels
        places = {label: at for at, label in enumerate(labels)}
        table = np.zeros((len(examples), len(labels)), np.float32)
        for row, example in zip(table, examples, strict=True):
            value = _value(self.task, example)
            if self.head.shape == "score":  # the two nearest points share it, so that their mean is the score
                place = np.interp(value, np.array(labels, float), range(len(labels)))
                row[:] = np.maximum(1 - np.abs(np.arange(len(labels)) - place), 0)
            else:
                named = value if isinstance(value, list) else [value]
                row[[places[label] for label in named if label in places]] = 1
        return table


def read_answers(task: Task, examples: Sequence[Example], known: Head | None = None) -> Answers:
    """The head for these training examples, with the labels of the `known` head. Raises InputError."""
    values = [_value(task, example) for example in examples]
    shape = task.shape.predicts if task.shape else "label"
    if None in values or shape is None or (known and known.shape != shape):
        raise InputError(NOT_FOR_ENCODERS)
    if len({example.system_text() for example in examples} - {""}) > 1:
        raise InputError("The rows' system prompts differ, and an encoder reads none. Use --student decoder.")
    if shape == "score":
        points = np.unique(values)
        if known:
            _check_scale(values, float(known.labels[0]), float(known.labels[-1]))
        if interpolates := len(points) > MOST_POINTS:
            points = np.unique(np.quantile(values, np.linspace(0, 1, POINTS)))
        head = Head(shape="score", labels=[f"{point:.12g}" for point in points], interpolates=interpolates)
        return Answers(known or head, task)
    if shape == "labels":
        labels = sorted({label for value in values for label in value})
    elif isinstance(choices := settled("auto", task, examples), Choices) and {*values} <= {*choices.labels}:
        shape, labels = "label", list(choices.labels)
    else:
        raise InputError(NOT_FOR_ENCODERS)
    return Answers(
        Head(shape=shape, labels=list(dict.fromkeys([*(known.labels if known else ()), *labels]))), task
    )


def _check_scale(scores: Sequence[float], low: float, high: float) -> None:
    """A head keeps its points, and would learn every score beyond them as the nearest."""
    if np.mean(np.clip(scores, low, high) != scores) > MOST_BEYOND:
        raise InputError(
            f"The adapter gives scores from {low:g} to {high:g}, and these rows go from {min(scores):g} to "
            f"{max(scores):g}. Rescale them, or train without --from."
        )


def _value(task: Task, example: Example) -> Any:
    """What the example's one reply means, or None if it has no such reply."""
    shown = task.demonstration(example)
    if not (shown and example.messages and len(shown.messages) == len(example.messages) + 1):
        return None
    reply: Mapping[str, Any] = shown.messages[-1]
    if reply.get("tool_calls") or reply.get("reasoning_content"):
        return None
    shape = task.shape
    is_read = shape and shape.predicts in ("labels", "score")
    return shape.value(reply["content"]) if shape and is_read else reply["content"]
