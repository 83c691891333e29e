"""What a judge must know to label a row."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tunewright.base.text import as_text


def show_row(row: Mapping[str, Any]) -> str:
    """A `name: value` line for each field."""
    return "\n".join(f"{name}: {as_text(value)}" for name, value in row.items())


@dataclass(frozen=True)
class Labelling:
    """A task with a `labelling()` method that returns one of these works with `data label --task`."""

    labels: Sequence[str]
    instructions: str  # what each label means
    field: str = "label"  # where a row keeps its label
    show: Callable[[Mapping[str, Any]], str] = show_row  # a row without its label, as text; may raise BadRow
