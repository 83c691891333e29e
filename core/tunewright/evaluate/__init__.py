"""Episodes to metrics, verdicts and the report. These names are public."""

from tunewright.evaluate.conclusion import check_requirement, conclusion_of
from tunewright.evaluate.display import conclusion_sentence
from tunewright.evaluate.metrics import Metric
from tunewright.evaluate.rival import Lesson, Rival, TextClassifier, prompt_text

__all__ = [
    "Lesson", "Metric", "Rival", "TextClassifier", "check_requirement", "conclusion_of",
    "conclusion_sentence", "prompt_text",
]  # fmt: skip
