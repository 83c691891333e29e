"""Episodes to metrics, verdicts and the report. These names are public."""

from tunewright.chat.encoder import prompt_text
from tunewright.evaluate.conclusion import check_bar, check_requirement, conclusion_of
from tunewright.evaluate.display import (
    CALIBRATION_ASSUMPTIONS,
    calibration_sentence,
    conclusion_sentence,
    coverage_table,
    metric_name,
)
from tunewright.evaluate.metrics import Metric
from tunewright.evaluate.rival import Rival, TextClassifier, TrainingData
from tunewright.evaluate.threshold import certify

__all__ = [
    "TrainingData", "Metric", "Rival", "TextClassifier", "check_requirement", "conclusion_of",
    "conclusion_sentence", "prompt_text", "CALIBRATION_ASSUMPTIONS", "calibration_sentence", "certify",
    "coverage_table", "check_bar", "metric_name",
]  # fmt: skip
