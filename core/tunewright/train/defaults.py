"""Settings that fit the training rows and the base model."""

import logging
import math
import os
from collections.abc import Sequence
from typing import Any

from tunewright.adapters.models import find_model
from tunewright.adapters.weight_size import weight_size
from tunewright.base.episodes import Example
from tunewright.base.labels import label_set
from tunewright.base.text import as_text
from tunewright.host.context import Context

log = logging.getLogger(__name__)

MOST_EPOCHS, MOST_TEXT_EPOCHS = 4, 3
LONG_RUN = 8000  # examples seen, from which larger batches and adapters pay
LARGE_WEIGHTS = 0.1  # from this root mean square, as in SmolLM2, a model takes the whole learning rate
USUAL_WEIGHTS = 0.02  # as in Granite. It is also transformers' default initialisation.
SFT_RATE, LEAST_RATE = 1e-3, 1e-4
ROWS_COMPARED = 1000
SEEN_FOR_A_ROW, MOST_VALIDATED = 20, 200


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
    # A batch computes its rows' common start once, so a long one makes a larger batch cheaper.
    shares_most = LONG_RUN / 4 <= epochs * len(examples) < LONG_RUN and _shares_most(
        examples[:ROWS_COMPARED], 8
    )
    return {
        "epochs": epochs,
        "batch_size": 16 if long or shares_most else 8,
        "rank": 32 if long else 16,
    }


def _shares_most(examples: Sequence[Example], batch_size: int) -> bool:
    """Whether the tools and instructions that all rows begin with would be over half of a batch."""
    texts = [as_text([example.tools, example.messages, example.target]) for example in examples]
    shared = len(os.path.commonprefix(texts))
    return shared > batch_size * (sum(map(len, texts)) / len(texts) - shared)


def fitting_rate(highest: float, context: Context) -> float:
    """Lower a learning rate in proportion for a base model with small weights, which diverges at it."""
    share = min(1, (_weight_size(context) or USUAL_WEIGHTS) / LARGE_WEIGHTS)
    return max(float(f"{highest * share:.1g}"), LEAST_RATE)


def scaled_rate(rate: float, context: Context) -> float:
    """Lower a recipe's rate by as much as SFT's own is lowered for this base model."""
    return float(f"{rate * fitting_rate(SFT_RATE, context) / SFT_RATE:.3g}")


def report_rate(rate: float, context: Context) -> None:
    if _weight_size(context):
        log.info(f"Chosen to fit the base model: lr {rate:g}.")
    else:
        log.info(f"The base model's weights cannot be measured here, so lr is a cautious {rate:g}.")


def _weight_size(context: Context) -> float | None:
    backend, name = context.backend(), context.model_name()
    if backend.hosted:
        return None
    return context.shared(
        ("weight size", name), lambda: weight_size(find_model(name)) or backend.weight_size(name)
    )


def validation_size(examples_seen: int) -> int:
    """How many rows a stage validates on, so that validating stays a small part of its work."""
    return min(max(examples_seen // SEEN_FOR_A_ROW, min(examples_seen, 32), 16), MOST_VALIDATED)
