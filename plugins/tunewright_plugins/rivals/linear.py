"""A linear classifier over the features of a prompt, tuned on validation rows."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

from tunewright import Example
from tunewright.evaluate import Lesson, TextClassifier, prompt_text

Features = Callable[[Sequence[str]], Any]
FEWEST_VALIDATION_ROWS = 50


class LinearClassifier(TextClassifier):
    def __init__(
        self, lesson: Lesson, features: Features, make: Callable[[float], Any], strengths: Sequence[float]
    ) -> None:
        """`make` takes one of `strengths`, the values of C to try. Of equals, the first is kept."""
        self.features = features
        self.inputs, self.replies = (
            features(texts_of(lesson.examples)),
            [reply for _, reply in lesson.examples],
        )
        tuned = len(lesson.validation) >= FEWEST_VALIDATION_ROWS
        with warnings.catch_warnings(action="ignore"):  # about convergence and labels with few rows
            models = [
                make(strength).fit(self.inputs, self.replies)
                for strength in strengths[: None if tuned else 1]
            ]
        if tuned:
            inputs, replies = features(texts_of(lesson.validation)), [reply for _, reply in lesson.validation]
            models.sort(key=lambda model: -model.score(inputs, replies))
        self.model = models[0]
        self.suspects: list[tuple[Example, str]] = []

    def predict(self, text: str) -> str:
        return str(self.model.predict(self.features([text]))[0])


def texts_of(pairs: Sequence[tuple[Example, str]]) -> list[str]:
    return [prompt_text(example.messages) for example, _ in pairs]


def can_classify(lesson: Lesson) -> bool:
    """Whether the job is to pick a label, and the rows show at least two."""
    if lesson.labels:
        lesson.require_rows()
    return bool(lesson.labels) and len({reply for _, reply in lesson.examples}) > 1
