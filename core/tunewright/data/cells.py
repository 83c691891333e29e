"""The values in a row: reaching them by a path, and reading those that a table holds as text."""

import ast
import re
import unicodedata
from collections.abc import Mapping
from typing import Any

from tunewright.base.text import as_text
from tunewright.data.json_rows import parse_json
from tunewright.data.rows import BadRow, Fields, fold_name

Row = Mapping[str, Any]

PYTHON_LITERAL = re.compile(r"\s*(\[\s*)*(\{\s*'|\[\s*'|\[\s*\(')")
STEP = re.compile(r"\.|\[(?=-?\d+\])")
SHEET_ERRORS = frozenset(
    {"#N/A", "#REF!", "#VALUE!", "#DIV/0!", "#NAME?", "#NUM!", "#NULL!", "#SPILL!", "#CALC!", "#ERROR!"}
)
NULLS = frozenset({"NULL", "NaN", "<NA>", "\\N"})  # as databases and pandas export an empty cell


def cell(row: Row, name: str) -> Any:
    """The value of a column, or of a path into one, such as `meta.answer` or `answers.text.0`."""
    value = row.get(name)
    steps = STEP.finditer(name) if value is None else ()
    if step := next((step for step in steps if name[: step.start()] in row), None):  # a name may have dots
        head, rest = name[: step.start()], name[step.end() :]
        inner = nested(row.get(head), head)
        rest = rest.replace("]", "", step[0] == "[")
        if isinstance(inner, list):
            return cell({str(index): inner[index] for index in range(-len(inner), len(inner))}, rest)
        return cell(Fields(inner), rest) if isinstance(inner, dict) else None
    return value


def column_of(path: str) -> str:
    """The column in which a path such as `meta.answer` starts."""
    return fold_name(re.split(r"[.\[]", path)[0])


def nested(value: Any, field: str) -> Any:
    """Tables hold lists and objects as text: as JSON or, if pandas wrote them, as Python prints them."""
    if not (isinstance(value, str) and value.lstrip().startswith(("[", "{"))):
        return value
    if PYTHON_LITERAL.match(value):
        # NumPy prints an array without commas, which Python would take for one joined text.
        items = re.sub(
            r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|\})(\s+(?=['"{]))?""", _with_comma, value.strip()
        )
        try:
            value = as_text(ast.literal_eval(items))
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            raise BadRow(field, "it is neither JSON nor a Python list", "Write it with json.dumps.") from None
    return parse_json(value, field)


def _with_comma(item: re.Match[str]) -> str:
    return f"{item[1]}, " if item[2] else item[1]


def cell_text(value: Any) -> str:
    """With composed accents: some programs save them apart, which gives other tokens for the same word."""
    return unicodedata.normalize("NFC", as_text(value))


def is_blank(value: Any) -> bool:
    return not value.strip() if isinstance(value, str) else value in (None, [], {})
