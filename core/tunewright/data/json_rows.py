"""JSON rows, streamed: one a line, in an array, or indented one after another."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice, tee
from typing import Any

from tunewright.data.rows import (
    MAX_NESTING,
    MAX_ROW_CHARACTERS,
    BadRow,
    Fields,
    Rows,
    Unreadable,
    check_characters,
    too_deep,
    too_large,
)
from tunewright.data.text import whole_lines

WRAPPERS = ("data", "rows", "examples", "records", "items", "instances", "train")
PADDING = " \t\n\ufeff\xa0\x1a\x1e"
BETWEEN_ROWS = re.compile(rf"(?:[{PADDING},]|```\w*)*")  # a Markdown fence comes along with pasted text
ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
REMEDIES = {  # by the text at which the parser stopped
    ("#", "//", "/*"): "JSON has no comments: remove this one.",
    ("'", "“", "”", "‘", "True", "False", "None"): (
        "JSON needs straight double quotes, and true, false and null: write it with json.dumps."
    ),
    ("]", "}", ","): "Remove the comma before the closing bracket.",
    ("\n", "\t"): "Inside a string, write a line break as \\n and a tab as \\t.",
}
CUT_SHORT = "It is cut short: complete it, or copy the file again."


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value = dict(pairs)
    if len(value) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise BadRow(key, "it is given twice", "Keep one.")
    return value


# Python writes NaN for a missing value.
DECODER = json.JSONDecoder(object_pairs_hook=_unique_keys, parse_constant=lambda _: None)


def parse_json(text: str, field: str | None = None) -> Any:
    """One JSON value within the limits, or a BadRow."""
    if len(text) > MAX_ROW_CHARACTERS:
        raise too_large()
    try:
        value = DECODER.decode(text)
    except (ValueError, RecursionError) as error:
        raise _invalid(error, field) from None
    if text.count("{") + text.count("[") > MAX_NESTING:
        _check_nesting(value)
    check_characters(json.dumps(value, ensure_ascii=False) if ESCAPED_SURROGATE.search(text) else text)
    return value


def json_rows(pieces: Iterator[str]) -> Rows:
    rows = _rows(pieces)
    first = list(islice(rows, 1))
    if first and isinstance(only := first[0][1], Fields):
        for inner in map(only.get, WRAPPERS):
            if isinstance(inner, list) and inner and isinstance(inner[0], dict):
                first += islice(rows, 1)
                if len(first) == 1:
                    return ((None, _row(json.dumps(value))) for value in inner)
    return chain(first, rows)


def _rows(pieces: Iterator[str]) -> Rows:
    ahead, pieces = tee(pieces)
    opening = (line.strip(PADDING).rstrip(",") for line in ahead if not BETWEEN_ROWS.fullmatch(line))
    first = next(opening, "")
    if first.startswith("["):
        one_a_line = first.endswith("]") and next(opening, "").startswith("[")
    elif '}{"' in first:  # rows that were written without line ends
        one_a_line = False
    else:
        one_a_line = first.endswith("}") or not (first.endswith(("[", "{")) or next(opening, "{")[:1] in '"[')
    return _lines(pieces) if one_a_line else _document(pieces)


def _lines(pieces: Iterator[str]) -> Rows:
    for number, line in enumerate(whole_lines(pieces), 1):
        if line.startswith("{") or not BETWEEN_ROWS.fullmatch(line):
            yield number, _row(line if len(line) > MAX_ROW_CHARACTERS else line.strip(PADDING).rstrip(","))


def _document(pieces: Iterator[str]) -> Rows:
    """Rows that span lines or share one. Text is held only until the row that it starts is whole."""
    text, at, line, in_array = "", 0, 1, False
    while gap := BETWEEN_ROWS.match(text, at):
        line, at = line + gap[0].count("\n"), gap.end()
        if text.startswith("]" if in_array else "[", at):
            at, in_array = at + 1, not in_array
            continue
        try:
            row = text[at : DECODER.raw_decode(text, at)[1]]
        except (BadRow, ValueError, RecursionError) as error:
            rest, cut = text[at:], _is_cut(error)
            if cut and len(rest) <= MAX_ROW_CHARACTERS and (more := _take(pieces, len(rest))):
                text, at = rest + more, 0
                continue
            if rest or in_array:
                fault = too_large() if cut and len(rest) > MAX_ROW_CHARACTERS else _invalid(error)
                yield line + text.count("\n", at, getattr(error, "pos", at)), Unreadable(*fault.args)
            return
        yield line, _row(row)
        line, at = line + row.count("\n"), at + len(row)


def _take(pieces: Iterator[str], size: int) -> str:
    """More than `size` characters, so that a long row is parsed only a few times as it arrives."""
    taken = []
    while size >= 0 and (piece := next(pieces, "")):
        taken.append(piece)
        size -= len(piece)
    return "".join(taken)


def _row(text: str) -> Fields | BadRow:
    try:
        value = parse_json(text)
    except BadRow as error:
        return error.holding([text], ["raw_row"])
    if isinstance(value, dict):
        return Fields(value)
    kind = "a list" if isinstance(value, list) else "a bare value"
    remedy = 'Make it an object, such as {"messages": [...]}.'
    return BadRow(None, f"the row is {kind}", remedy).holding([text], ["raw_row"])


def _check_nesting(value: Any) -> None:
    level = [value]
    for _ in range(MAX_NESTING):
        members = (v.values() if isinstance(v, dict) else v for v in level if isinstance(v, dict | list))
        level = [member for member in chain.from_iterable(members) if isinstance(member, dict | list)]
    if level:
        raise too_deep()


def _is_cut(error: Exception) -> bool:
    """Whether more text could mend the error. The longest word that can be cut in two is -Infinity."""
    return isinstance(error, json.JSONDecodeError) and (
        error.msg.startswith("Unterminated") or len(error.doc) - error.pos < len("-Infinity")
    )


def _invalid(error: Exception, field: str | None = None) -> BadRow:
    if isinstance(error, BadRow | RecursionError):
        return error if isinstance(error, BadRow) else too_deep()
    if not isinstance(error, json.JSONDecodeError):
        return BadRow(field, "a number has thousands of digits", "Put it in quotes.")
    cause, here = error.msg.removesuffix(" at").removesuffix(" starting"), error.doc[error.pos :][:40]
    remedy = next((text for marks, text in REMEDIES.items() if here.startswith(marks)), None)
    remedy = remedy or (CUT_SHORT if _is_cut(error) else "Correct it.")
    return BadRow(field, f"not valid JSON ({cause} at {here!r})", remedy)
