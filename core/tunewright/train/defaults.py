"""Settings that fit the training rows and the base model."""

import math
from collections.abc import Sequence
from typing import Any

from tunewright.adapters.models import find_model
from tunewright.adapters.weight_size import weight_size
from tunewright.base.episodes import Example
from tunewright.base.labels import label_set
from tunewright.host.context import Context

MOST_EPOCHS, MOST_TEXT_EPOCHS = 4, 3
LONG_RUN = 8000  # examples seen, from which larger batches and adapters pay
LARGE_WEIGHTS = 0.1  # from this root mean square, as in SmolLM2, a model takes the whole learning rate
USUAL_WEIGHTS = 0.02  # as in Granite. It is also transformers' default initialisation.
LEAST_RATE = 1e-4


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


def fitting_rate(highest: float, context: Context) -> float:
    """Lower a learning rate in proportion for a base model with small weights, which diverges at it."""
    size = None if context.backend().hosted else weight_size(find_model(context.model_name()))
    share = min(1, (size or USUAL_WEIGHTS) / LARGE_WEIGHTS)
    return max(float(f"{highest * share:.1g}"), LEAST_RATE)
