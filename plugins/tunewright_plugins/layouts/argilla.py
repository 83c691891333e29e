"""Argilla's records. Only submitted responses are answers: a suggestion is a model's guess."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from tunewright.data.cells import nested
from tunewright.data.rows import Fields
from tunewright.dataset import Layout, LayoutRow, Source
from tunewright_plugins.layouts.annotations import agreed, marked_words

OWN = ("status", "_server_id", "inserted_at", "updated_at", "external_id", "vectors")
Response = tuple[str, Any, Any]  # its question, value and status


class Argilla(Layout):
    @staticmethod
    def recognises(source: Source) -> bool:
        if {"fields", "responses"} <= source.fields:
            return isinstance(source.first_rows[0]["fields"], dict)
        signs = ("_server_id" in source.fields and name.endswith(".responses") for name in source.fields)
        first_version = any(_are_responses(cell) for row in source.first_rows for cell in row.values())
        return first_version or any(signs) or any(name.endswith(".responses.users") for name in source.fields)

    def read(self, record: Fields) -> LayoutRow:
        if isinstance(fields := record.get("fields"), dict):
            columns = {"id": record.get("id"), **fields, "metadata": record.get("metadata")}
        else:
            own = (".responses", ".suggestion")
            guesses = tuple(f"{name}{mark}suggestion" for name in record for mark in "-_")  # of version 1
            columns = {k: v for k, v in record.items() if k not in OWN and not any(s in k for s in own)}
            columns = {k: v for k, v in columns.items() if not k.startswith(guesses)}
            columns = {k: v for k, v in columns.items() if v != [] and not _are_responses(v)}
        given = defaultdict(list)
        for question, value, status in _responses(record):
            if status in (None, "submitted") and value is not None:
                given[question].append({question: _answer(value, columns)})
        if not given or record.get("status") == "discarded":
            return LayoutRow(columns, left_out="they are pending or discarded, with no submitted response.")
        return LayoutRow(columns, {question: agreed(each)[question] for question, each in given.items()})


def _are_responses(cell: Any) -> bool:
    """Whether a cell is a question's column, as version 1 puts it on the Hub."""
    first = cell[0] if isinstance(cell, list) and cell else None
    return isinstance(first, dict) and first.keys() == {"user_id", "value", "status"}


def _responses(record: Fields) -> Iterator[Response]:
    for question in (name for name, cell in record.items() if name != "responses" and _are_responses(cell)):
        yield from ((question, one["value"], one["status"]) for one in record[question])
    responses = record.get("responses")
    if isinstance(responses, dict):
        for question, each in responses.items():
            yield from ((question, one.get("value"), one.get("status")) for one in each)
    elif isinstance(responses, list):  # as the server and version 1 have them: by user
        for one in responses:
            yield from ((k, v["value"], one.get("status")) for k, v in (one.get("values") or {}).items())
    for name in (name for name in record if name.endswith(".responses")):
        values = nested(record[name], name) or []
        statuses = nested(record.get(f"{name}.status"), name) or [None] * len(values)
        question = name.removesuffix(".responses")
        yield from ((question, value, status) for value, status in zip(values, statuses, strict=True))


def _answer(value: Any, columns: dict[str, Any]) -> Any:
    if not (isinstance(value, list) and value and isinstance(value[0], dict)):
        return value
    if "rank" in value[0]:
        return " > ".join(item["value"] for item in sorted(value, key=lambda item: item["rank"]))
    # A record does not say which field its spans mark.
    texts = [text for text in columns.values() if isinstance(text, str)]
    return marked_words(columns.get("text") or max(texts, key=len), value)
