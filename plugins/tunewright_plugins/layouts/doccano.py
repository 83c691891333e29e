"""doccano's exports. Rows that other tools write with a text and its spans are read alike."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from tunewright.data import columns
from tunewright.data.cells import nested
from tunewright.data.rows import BadRow, Fields, TableRow, fold_name
from tunewright.data.sample import reads_as_words
from tunewright.dataset import Layout, LayoutRow, Source
from tunewright_plugins.layouts.annotations import marked_words, other_targets, span_of

QUESTIONS = ("label", "labels", "cats", "entities", "spans")
OWN = (*QUESTIONS, "comments", "relations", "tokens", "data")
SIGNS = {"comments", "data", "annotation_approver"}  # of an export, in one version or another
FEWEST_UNREACHED = 10
MOST_CELLS = 2000


class Doccano(Layout):
    def __init__(self, source: Source) -> None:
        self.kinds = _kinds(source)
        self.text = str(_text_column(source))
        self.inputs = ["text" if self.text == "data" else self.text]
        # An export holds the texts that nobody has opened yet, which look like texts with nothing to mark.
        gaps = [0]
        self.last = at = -1
        for at, row in enumerate(source.rows()):
            if any(row.get(name) not in (None, "", [], "[]") for name in self.kinds):
                gaps.append(at - self.last - 1)
                self.last = at
        if not source.fields & SIGNS or at - self.last < max(FEWEST_UNREACHED, 2 * max(gaps) + 1):
            self.last = at

    @staticmethod
    def recognises(source: Source) -> bool:
        column, others = _text_column(source), source.fields & {"_input_hash", "answer", "annotation_id"}
        kinds = _kinds(source) if column and not others else {}
        return bool(kinds) if column in ("text", "data") else "spans" in kinds.values()

    def records(self, source: Source) -> Iterator[Fields]:
        for at, row in enumerate(source.rows()):
            self.unreached = at > self.last
            yield row

    def read(self, record: Fields) -> LayoutRow:
        text = record[self.text]
        answers = other_targets(record) if "spans" in self.kinds.values() else {}
        for name, kind in self.kinds.items():
            value = record.get(name) or []
            if kind == "spans":
                answers[name] = marked_words(text, nested(value, name))
            elif isinstance(value, str):
                answers[name] = _split(value) if kind == "labels" else value
            else:
                answers[name] = value if kind == "labels" else value[:1]
        others = {
            key: value for key, value in record.items() if fold_name(key) not in (*OWN, *answers, self.text)
        }
        left_out = "they follow the last annotated row, so nobody may have seen them." * self.unreached
        return LayoutRow(others | {self.inputs[0]: text}, answers, left_out or None)


def _text_column(source: Source) -> str | None:
    named = [name for name in ("text", "data") if name in source.fields]
    familiar = source.fields.intersection([*columns.INPUTS, *columns.CONTEXTS])
    return named[0] if named else min(familiar) if len(familiar) == 1 else None


def _kinds(source: Source) -> dict[str, str]:
    """What each column of annotations holds: spans, labels, or texts of which any one is right."""
    kinds = {}
    signed = {"id", "comments"} <= source.fields
    for name in (name for name in QUESTIONS if name in source.fields):
        cells = list(islice((cell for row in source.rows() if (cell := row.get(name))), MOST_CELLS))
        if _are_spans(cells, name):
            kinds[name] = "spans"
        elif cells and all(isinstance(cell, list) and isinstance(cell[0], str) for cell in cells):
            if "comments" in source.fields or name == "cats" or source.fields == {"id", "text", "label"}:
                kinds[name] = "texts" if _are_written(cells) else "labels"
        elif cells and name == "label" and isinstance(source.first_rows[0], TableRow):
            lists = list(map(_split, cells))
            if (joined := _are_joined(lists)) or signed:
                kinds[name] = "texts" if _are_written(lists) and not joined else "labels"
    classes = (row.get("label") for row in source.first_rows)
    if kinds and any(isinstance(cell, str) and cell.strip("[] ") for cell in classes):
        kinds.setdefault("label", "texts")  # a class beside the spans is a second question
    return kinds


def _are_written(lists: list[list[str]]) -> bool:
    texts = [str(text) for each in lists for text in each]
    return len(set(texts)) > 0.9 * len(texts) and 2 * sum(map(reads_as_words, texts)) > len(texts)


def _are_joined(lists: list[list[str]]) -> bool:
    """Whether the parts between # are labels of their own, which also come alone or with others."""
    distinct = set(map(tuple, lists))
    uses = Counter(part for each in distinct for part in each)
    joined = [part for each in distinct if each[1:] for part in each]
    alone, again = sum((part,) in distinct for part in joined), sum(uses[part] > 1 for part in joined)
    # In classes such as FOOD#PRICES and DRINKS#QUALITY, each part keeps its place.
    places = {(part, at, len(each)) for each in distinct for at, part in enumerate(each)}
    moving = len(places) > len(uses)
    return bool(joined) and (2 * alone >= len(joined) or (moving and 2 * again > len(joined)))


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
