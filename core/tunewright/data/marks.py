"""Columns that mark or score a row's reply, so that only the good replies are learned."""

from typing import Any

from tunewright.data.cells import Row, is_blank
from tunewright.data.rows import BadRow, fold_name
from tunewright.data.sample import Sample

MARKS = {
    **dict.fromkeys(("true", "yes", "good", "desirable", "up", "thumbs_up", "like", "positive"), 1.0),
    **dict.fromkeys(("false", "no", "bad", "undesirable", "down", "thumbs_down", "dislike", "negative"), 0.0),
}


def read_score(row: Row, name: str) -> float | None:
    value: Any = row.get(name)
    value = value.get("value") if isinstance(value, dict) else value
    if is_blank(value) or str(row.get("isScored")).strip().lower() in ("false", "0", "no"):
        return None
    if (mark := MARKS.get(fold_name(str(value)))) is not None:
        return mark
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        raise BadRow(name, f"{value!r} is not a number", "Write it as one, such as 0.8.") from None


def marks_some_bad(sample: Sample, name: str) -> bool:
    marks = {str(mark).removesuffix(".0") for mark in sample.values(name) if name in sample.common}
    scores = {MARKS.get(fold_name(mark), {"1": 1, "0": 0, "-1": 0}.get(mark)) for mark in marks}
    return 0 in scores and None not in scores


def is_true_or_false(sample: Sample, name: str) -> bool:
    marks = {str(mark).strip().lower() for mark in sample.values(name) if name in sample.names}
    return bool(marks) and marks <= {"true", "false"}
