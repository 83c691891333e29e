"""JSON rows, streamed: one a line, in an array, or indented one after another."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice, pairwise, tee
from typing import Any

import ijson.backends.python as ijson  # the C backend turns a damaged character into "?" and refuses long ids
from ijson import JSONError, sendable_list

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
GAP = re.compile(rf"[{PADDING}]*(```\w*\s*)?")  # also a Markdown fence, which comes along with pasted text
ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
NAN = re.compile(r'(?<=[^\\\s\[,:]"):\s*(NaN|-?Infinity)\b')  # Python writes it for a missing value
ENDLESS_NESTING = re.compile(r'(?:(?:\[|\{\s*"\w*":)\s*){1000}')  # ijson would take minutes over it
REMEDIES = {  # by what the parser says, and the text at which it stopped
    r"""at ['"](#|//|/\*)""": "JSON has no comments: remove this one.",
    r"""at ['"](\\?'|[“”‘]|True|False|None)""": (
        "JSON needs straight double quotes, and true, false and null: write it with json.dumps."
    ),
    r"""trailing comma|at ['"][]}]""": "Remove the comma before the closing bracket.",
    r"symbol '\{'": "Put a comma between two rows.",
    "Invalid control": "Inside a string, write a line break as \\n and a tab as \\t.",
    "at ''|Unterminated|Incomplete": "It is cut short: complete it, or copy the file again.",
}


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value = dict(pairs)
    if len(value) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise BadRow(key, "it is given twice", "Keep one.")
    return value


class _UniqueKeys(dict[str, Any]):
    def __setitem__(self, key: str, value: Any) -> None:
        if key in self:
            raise Unreadable(key, "it is given twice", "Keep one.")
        super().__setitem__(key, value)


DECODER = json.JSONDecoder(object_pairs_hook=_unique_keys, parse_constant=lambda _: None)


def parse_json(text: str, field: str | None = None) -> Any:
    """One JSON value within the limits, or a BadRow."""
    if len(text) > MAX_ROW_CHARACTERS:
        raise too_large()
    try:
        value = DECODER.decode(text)
    except RecursionError:
        raise too_deep() from None
    except json.JSONDecodeError as error:
        cause = error.msg.removesuffix(" at").removesuffix(" starting")
        raise BadRow(field, *_invalid(cause, text[error.pos :])) from None
    except ValueError:
        raise BadRow(field, "a number has thousands of digits", "Put it in quotes.") from None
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
    opening = (line.strip(PADDING).rstrip(",") for line in ahead if not GAP.fullmatch(line))
    first = next(opening, "")
    if first.startswith("["):
        one_a_line = first.endswith("]") and next(opening, "").startswith("[")
    elif '}{"' in first:  # rows that were written without line ends
        one_a_line = False
    else:
        one_a_line = first.endswith("}") or not (first.endswith(("[", "{")) or next(opening, "{")[:1] in '"[')
    return _lines(pieces) if one_a_line else _document(pieces, "item" if first.startswith("[") else "")


def _lines(pieces: Iterator[str]) -> Rows:
    for number, line in enumerate(whole_lines(pieces), 1):
        if line.startswith("{") or not GAP.fullmatch(line):
            yield number, _row(line if len(line) > MAX_ROW_CHARACTERS else line.strip(PADDING).rstrip(","))


def _document(pieces: Iterator[str], prefix: str) -> Rows:
    """Values that span lines. ijson is fed a line at a time, so that each row can be told with its line."""
    values = sendable_list()
    parser = ijson.items_coro(values, prefix, map_type=_UniqueKeys, use_float=True, multiple_values=True)
    number, start, size, piece = 1, 0, 0, ""
    try:
        for piece, following in pairwise(chain(pieces, [""])):
            start, size = start or ("{" in piece and number), size + len(piece)
            if ENDLESS_NESTING.search(piece):
                raise too_deep(Unreadable)
            if not GAP.fullmatch(piece):
                text = piece.rstrip(",\n") if following.rstrip() == "]" else piece
                parser.send(NAN.sub(": null", text).encode(errors="backslashreplace"))
            if values:
                yield from ((start or number, _row(json.dumps(v, ensure_ascii=False))) for v in values)
                start = size = 0
                values.clear()
            elif size > MAX_ROW_CHARACTERS:
                raise too_large(Unreadable)
            number += piece.endswith("\n")
        parser.close()
    except (JSONError, ValueError) as error:
        yield number, Unreadable(None, *_invalid(str(error).partition(" at ")[0], piece.strip()))
    except (Unreadable, RecursionError) as error:
        yield number, error if isinstance(error, Unreadable) else too_deep(Unreadable)
    finally:
        with suppress(JSONError):  # a reader that stops early leaves the document open
            parser.close()


def _row(text: str) -> Fields | BadRow:
    try:
        value = parse_json(text)
    except BadRow as error:
        return error
    if isinstance(value, dict):
        return Fields(value)
    kind = "a list" if isinstance(value, list) else "a bare value"
    return BadRow(None, f"the row is {kind}", 'Make it an object, such as {"messages": [...]}.')


def _check_nesting(value: Any) -> None:
    level = [value]
    for _ in range(MAX_NESTING):
        members = (v.values() if isinstance(v, dict) else v for v in level if isinstance(v, dict | list))
        level = [member for member in chain.from_iterable(members) if isinstance(member, dict | list)]
    if level:
        raise too_deep()


def _invalid(cause: str, here: str) -> tuple[str, str]:
    problem = f"not valid JSON ({cause} at {here[:40]!r})"
    return problem, next((text for mark, text in REMEDIES.items() if re.search(mark, problem)), "Correct it.")
