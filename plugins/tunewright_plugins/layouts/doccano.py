"""doccano's exports. Rows that other tools write with a text and its spans are read alike."""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from tunewright import Layout, LayoutRow, Source
from tunewright.data.cells import nested
from tunewright.data.rows import BadRow, Fields, TableRow, fold_name
from tunewright_plugins.layouts.annotations import marked_words, span_of

QUESTIONS = ("label", "labels", "cats", "entities", "spans")
OWN = (*QUESTIONS, "comments", "relations", "tokens", "data")
FEWEST_UNREACHED = 3
MOST_CELLS = 2000


class Doccano(Layout):
    def __init__(self, source: Source) -> None:
        self.kinds = _kinds(source)
        self.inputs = ["text"]
        # An export holds the texts that nobody has opened yet, which look like texts with nothing to mark.
        gaps = [0]
        self.last = at = -1
        for at, row in enumerate(source.rows()):
            if any(row.get(name) not in (None, "", [], "[]") for name in self.kinds):
                gaps.append(at - self.last - 1)
                self.last = at
        if at - self.last < max(FEWEST_UNREACHED, 2 * max(gaps) + 1):
            self.last = at

    @staticmethod
    def recognises(source: Source) -> bool:
        return bool(source.fields & {"text", "data"} and not {"_input_hash", "answer"} & source.fields) and (
            bool(_kinds(source))
        )

    def records(self, source: Source) -> Iterator[Fields]:
        for at, row in enumerate(source.rows()):
            self.unreached = at > self.last
            yield row

    def read(self, record: Fields) -> LayoutRow:
        text = record["text"] if "text" in record else record["data"]
        answers: dict[str, Any] = {}
        for name, kind in self.kinds.items():
            value = record.get(name) or []
            if kind == "spans":
                answers[name] = marked_words(text, nested(value, name))
            elif isinstance(value, str):
                answers[name] = _split(value) if kind == "labels" else value
            else:
                answers[name] = value if kind == "labels" else value[:1]
        others = {key: value for key, value in record.items() if fold_name(key) not in (*OWN, "text")}
        left_out = "they follow the last annotated row, so nobody may have seen them." * self.unreached
        return LayoutRow(others | {"text": text}, answers, left_out or None)


def _kinds(source: Source) -> dict[str, str]:
    """What each column of annotations holds: spans, labels, or texts of which any one is right."""
    kinds = {}
    for name in (name for name in QUESTIONS if name in source.fields):
        cells = list(islice((cell for row in source.rows() if (cell := row.get(name))), MOST_CELLS))
        if _are_spans(cells, name):
            kinds[name] = "spans"
        elif cells and all(isinstance(cell, list) and isinstance(cell[0], str) for cell in cells):
            texts = [text for cell in cells for text in map(str, cell)]
            written = len(set(texts)) > 0.9 * len(texts) and 2 * sum(" " in t for t in texts) > len(texts)
            if "comments" in source.fields or name == "cats" or source.fields == {"id", "text", "label"}:
                kinds[name] = "texts" if written else "labels"
        elif isinstance(source.first_rows[0], TableRow) and name == "label":
            parts = [_split(cell) for cell in cells]
            alone = {each[0] for each in parts if len(each) == 1}
            joined = [part for each in parts if len(each) > 1 for part in each]
            known = sum(part in alone for part in joined)
            if joined and 2 * known > len(joined) or (cells and {"id", "comments"} <= source.fields):
                written = len({part for each in parts for part in each}) > 0.9 * sum(map(len, parts))
                kinds[name] = "texts" if written and not known else "labels"
    return kinds


def _are_spans(cells: list[Any], name: str) -> bool:
    for cell in cells:
        with suppress(BadRow, ValueError, TypeError, KeyError):
            if spans := nested(cell, name):
                return bool(span_of(spans[0]))
            continue
        break
    return False


def _split(cell: str) -> list[str]:
    """doccano joins a row's labels with #, which also ends the name C#."""
    return [part.strip() for part in re.split(r"#(?=[^#\s])", cell) if part.strip()]
