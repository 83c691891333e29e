"""SFT settings that fit the training rows."""

import math
from collections.abc import Sequence
from typing import Any

from tunewright.base.episodes import Example
from tunewright.base.labels import label_set

MOST_EPOCHS, MOST_TEXT_EPOCHS = 4, 3
LONG_RUN = 8000  # examples seen, from which larger batches and adapters pay


def fitting_options(examples: Sequence[Example], epochs: float | None = None) -> dict[str, Any]:
    """Choose the epochs, the batch size and the rank for these examples.

    The fewer rows there are of each label, the more often each must be seen. JSON is graded whole, and so
    gains from more passes than free text does.
    """
    labels = len(label_set([example.target for example in examples]))
    if labels:
        fitting = min(round(25 / math.sqrt(len(examples) / labels)), MOST_EPOCHS)
    elif all(str(example.target).startswith("{") for example in examples):
        fitting = min(round(200 / math.sqrt(len(examples))), MOST_EPOCHS)
    else:
        fitting = min(round(100 / math.sqrt(len(examples))), MOST_TEXT_EPOCHS)
    epochs = epochs or max(fitting, 1)
    long = epochs * len(examples) >= LONG_RUN
    return {
        "epochs": epochs,
        "batch_size": 16 if long else 8,
        "rank": 32 if long else 16,
    }
