"""Targets that are not one cell as it stands: several columns, or labels and messages written as text."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from tunewright.data import columns
from tunewright.data.cells import NULLS, SHEET_ERRORS, Row, cell, is_blank, nested
from tunewright.data.rows import BadRow, fold_name
from tunewright.data.sample import Sample

BITS = {
    **dict.fromkeys(("1", "1.0", "true", "yes", "x"), True),
    **dict.fromkeys(("0", "0.0", "false", "no", "none", ""), False),
}
VECTOR = re.compile(r"\[\s*((?:[01](?:\.0*)?|True|False)(?:[,\s]+|(?=\]))){2,}\]", re.IGNORECASE)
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
    if values and all(VECTOR.fullmatch(str(value)) for value in values):
        # Lists of class ids differ in length, and hold no id twice.
        vectors = [_bits(value) for value in values]
        if len({len(vector) for vector in vectors}) == 1:
            return DerivedTarget([target], partial(_positions, target, len(vectors[0])))
    if values and all(isinstance(value, str) and LIST_OF_TEXTS.fullmatch(value) for value in values):
        return DerivedTarget([target], lambda row: nested(_filled(row, target), target))
    return None


def one_hot_columns(sample: Sample, names: Sequence[str]) -> list[str]:
    """Those of these columns that hold nothing but 0 and 1 or the like, if there are several."""
    found = [name for name in names if all(_bit(value) is not None for value in sample.values(name))]
    return found if sum(bool(sample.values(name)) for name in found) > 1 else []


def _bit(value: Any) -> bool | None:
    return BITS.get(str(value).strip().lower())


def _ticked(names: Sequence[str], row: Row) -> list[str]:
    bits = {name: _bit(cell(row, name)) for name in names}
    for name in (name for name, bit in bits.items() if bit is None):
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


def _bits(vector: Any) -> list[bool]:
    return [item[0] in "1Tt" for item in re.findall(r"[\w.]+", str(vector))]


def _positions(name: str, size: int, row: Row) -> list[str]:
    """A vector does not name its labels, so each is called by its position."""
    if not VECTOR.fullmatch(str(value := _filled(row, name))) or len(bits := _bits(value)) != size:
        raise BadRow(name, f"it is not {size} times 0 or 1, as in other rows", "Give one for each label.")
    return [str(at) for at, bit in enumerate(bits) if bit]


def _message(name: str, row: Row) -> Any:
    return nested(value, name) if REPLY.match(str(value := _filled(row, name))) else value


def _filled(row: Row, name: str) -> Any:
    if is_blank(value := cell(row, name)):
        raise BadRow(name, "it is empty", "Fill it in, or remove the row.")
    return value
