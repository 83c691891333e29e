"""Metrics that a user reads off the end of an OpenEnv episode, by naming fields."""

import json
import math
import operator
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from tunewright import InputError

LAST_ACTION = "last_action"  # the name under which the model's last valid action joins the observation
OPERATORS: dict[str, Callable[[Any, Any], bool]] = {
    "==": operator.eq,
    "!=": operator.ne,
    ">=": operator.ge,
    "<=": operator.le,
    ">": operator.gt,
    "<": operator.lt,
}
TERM = re.compile(rf"\s*([\w.-]+)\s*(?:({'|'.join(OPERATORS)})\s*('[^']*'|\"[^\"]*\"|[^\s'\"=<>]+)\s*)?")
AND = re.compile(r"\s+and\s+")


@dataclass(frozen=True)
class Term:
    """A field, and perhaps a comparison of it with a value."""

    path: str
    comparison: str | None = None
    value: Any = None

    def holds(self, fields: Mapping[str, Any]) -> bool:
        """Whether the comparison is true. A field that is absent passes none."""
        found = find_field(fields, self.path)
        if found is None or self.comparison is None:
            return bool(found)
        if isinstance(self.value, str):
            return OPERATORS[self.comparison](found, self.value)
        return OPERATORS[self.comparison](_as_number(self.path, found), self.value)


class ObservationMetric:
    """A field such as `info.score`, or a condition such as `stage == CLOSE and info.score > 0`."""

    def __init__(self, expression: str) -> None:
        self.terms = [_parse_term(part, expression) for part in AND.split(expression)]

    def measure(self, fields: Mapping[str, Any]) -> float | None:
        """1 or 0 for a condition. For a field, its number or its length, or None if it is absent."""
        first = self.terms[0]
        if len(self.terms) > 1 or first.comparison:
            return float(all(term.holds(fields) for term in self.terms))
        found = find_field(fields, first.path)
        return None if found is None else _as_number(first.path, found)


def find_field(fields: Mapping[str, Any], path: str) -> Any:
    """The value at a dotted path, or None."""
    found: Any = fields
    for key in path.split("."):
        found = found.get(key) if isinstance(found, Mapping) else None
    return found


def _as_number(path: str, value: Any) -> float:
    if isinstance(value, list):
        return len(value)
    if isinstance(value, int | float) and math.isfinite(value):
        return float(value)
    raise InputError(
        f"The option observation_metrics needs a number or a list in '{path}', which holds "
        f"{json.dumps(value)[:80]}. Name a field inside it, as {path}.NAME, or write {path} == WORD."
    )


def _parse_term(text: str, expression: str) -> Term:
    if match := TERM.fullmatch(text):
        path, comparison, word = match.groups()
        term = Term(path, comparison, word and _parse_value(word))
        if comparison in (None, "==", "!=") or not isinstance(term.value, str):
            return term
    raise InputError(
        f"The option observation_metrics cannot read '{expression}'. Write a field, such as info.score, "
        "or comparisons joined by `and`, such as: stage == CLOSE and info.score > 0."
    )


def _parse_value(word: str) -> float | str:
    if word.lower() in ("true", "false"):
        return float(word.lower() == "true")
    try:
        return float(word)
    except ValueError:
        return word.strip("'\"")
