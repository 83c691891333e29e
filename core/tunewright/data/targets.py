"""Targets that are not one cell as it stands: several columns, or labels and messages written as text."""

import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from tunewright.data import columns
from tunewright.data.cells import NULLS, SHEET_ERRORS, Row, cell, is_blank, nested
from tunewright.data.rows import BadRow, fold_name
from tunewright.data.sample import Sample

BITS = {**dict.fromkeys(("true", "yes", "x"), 1), **dict.fromkeys(("false", "no", "none", ""), 0)}
NEARLY_ALL = 0.9  # a few odd cells are bad rows, and do not change how the others are read
LIST_OF_TEXTS = re.compile(r"""\[\s*(["'].*)?\]""", re.DOTALL)
REPLY = re.compile(r'\{\s*"(?:(?:content|tool_calls)".*")?role":\s*"assistant"', re.DOTALL)
LABEL_LISTS = (*columns.LABELS, "tags", "categories", "intents", "classes", "topics", "target", "targets")


@dataclass(frozen=True)
class DerivedTarget:
    """How a row's target is made of its cells."""

    columns: Sequence[str]
    read: Callable[[Row], Any]  # raises BadRow
    structured: bool = True  # whether it is a list or an object


def derive_target(sample: Sample, target: str | None) -> DerivedTarget | None:
    """None where the target is a cell as it stands."""
    if not target:
        return None
    if copies := sample.repeated.get(fold_name(target)):
        return DerivedTarget(copies, lambda row: [row[name] for name in copies if row[name]])
    if not sample.has(target):
        written = {fold_name(key): key for key in (*sample.rows[0], *sample.header)}
        names = [written.get(fold_name(name), name.strip()) for name in target.split(",") if name.strip()]
        one_hot = one_hot_columns(sample, names) == names
        return DerivedTarget(names, partial(_ticked if one_hot else _fields, names)) if names[1:] else None
    if any(isinstance(value, str) and REPLY.match(value) for value in sample.values(target)):
        return DerivedTarget([target], partial(_message, target), structured=False)
    values = sample.values(target) if fold_name(target) in LABEL_LISTS else []
    # Lists of class ids differ in length, or hold other numbers.
    sizes = Counter(len(bits) for bits in map(_vector, values) if bits[1:] and set(bits) <= {0, 1})
    for size in (size for size, count in sizes.items() if count >= NEARLY_ALL * len(values)):
        return DerivedTarget([target], partial(_positions, target, size))
    lists = sum(isinstance(value, str) and bool(LIST_OF_TEXTS.fullmatch(value)) for value in values)
    if lists > NEARLY_ALL * len(values):
        return DerivedTarget([target], lambda row: nested(_filled(row, target), target))
    return None


def one_hot_columns(sample: Sample, names: Sequence[str]) -> list[str]:
    """Those of these columns that hold nothing but 0 and 1 or the like, if there are several."""
    found = []
    for name in names:
        numbers = [number for number in map(_number, sample.values(name)) if number is not None]
        if set(numbers) <= {0, 1} and len(numbers) >= NEARLY_ALL * len(sample.values(name)):
            found.append(name)
    return found if sum(bool(sample.values(name)) for name in found) > 1 else []


def _number(value: Any) -> float | None:
    with suppress(ValueError):
        return number if math.isfinite(number := float(str(value))) else None
    return BITS.get(str(value).strip().lower())


def _ticked(names: Sequence[str], row: Row) -> list[str]:
    bits = {name: _number(cell(row, name)) for name in names}
    for name in (name for name, bit in bits.items() if bit not in (0, 1)):
        raise BadRow(name, f"it holds {cell(row, name)!r}, and other rows hold 0 or 1", "Write 0 or 1.")
    return [name for name, bit in bits.items() if bit]


def _fields(names: Sequence[str], row: Row) -> dict[str, Any]:
    values = {name: cell(row, name) for name in names}
    values = {k: None if isinstance(v, str) and (is_blank(v) or v in NULLS) else v for k, v in values.items()}
    for name in (name for name, value in values.items() if str(value) in SHEET_ERRORS):
        raise BadRow(name, f"it holds {values[name]}, which stands for an error", "Fill it in.")
    if all(value is None for value in values.values()):
        raise BadRow(",".join(names), "they are all empty", "Fill them in, or remove the row.")
    return values


def _vector(value: Any) -> list[float | None]:
    """The numbers of a list, which a table holds as text, and NumPy writes without commas."""
    items = re.findall(r"""[^\s,'"[\]]+""", text) if (text := str(value)).startswith("[") else []
    return [None if item == "None" else _number(item) for item in items]


def _positions(name: str, size: int, row: Row) -> list[str]:
    """A vector does not name its labels, so each is called by its position."""
    if len(bits := _vector(_filled(row, name))) != size or not set(bits) <= {0, 1}:
        raise BadRow(name, f"it is not {size} times 0 or 1, as in other rows", "Give one for each label.")
    return [str(at) for at, bit in enumerate(bits) if bit]


def _message(name: str, row: Row) -> Any:
    return nested(value, name) if REPLY.match(str(value := _filled(row, name))) else value


def _filled(row: Row, name: str) -> Any:
    if is_blank(value := cell(row, name)):
        raise BadRow(name, "it is empty", "Fill it in, or remove the row.")
    return value
