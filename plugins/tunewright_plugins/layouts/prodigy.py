"""Prodigy's tasks. `answer` is the target where the question was yes or no, and else marks the good rows."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from tunewright.base.text import fold_label
from tunewright.data.cells import nested
from tunewright.data.layouts import MISFITS
from tunewright.data.rows import BadRow, Fields, fold_name
from tunewright.dataset import Layout, LayoutRow, Source
from tunewright_plugins.layouts.annotations import REPEATED, agreed, marked_words, span_of

ANSWERS = ("accept", "reject", "ignore")
OWN = (
    *("answer", "accept", "options", "label", "spans", "tokens", "relations", "user_input"),
    *("config", "versions", "sessions", "score", "priority", "flagged", "view_id", "html", "field_id"),
)
SUGGESTED_SPANS = ("ner", "spans", "pos")  # views that ask about one span, so that others are unmarked


class Prodigy(Layout):
    def __init__(self, source: Source) -> None:
        rows = source.first_rows
        self.suggested = any(row.get("_view_id") in SUGGESTED_SPANS for row in rows)
        manual = "spans" in source.fields or any(str(row.get("_view_id")).endswith("manual") for row in rows)
        # In a question about the whole text, spans only show which pattern matched.
        manual &= not all(row.get("_view_id") == "classification" for row in rows)
        typed = sorted({row["field_id"] for row in rows if row.get("field_id")} - {"user_input"})
        self.questions = [
            name for name in ("accept", "user_input", *typed) if fold_name(name) in source.fields
        ]
        self.questions += ["spans"] * (manual and not self.suggested)
        # Where the rows ask about different labels, the label is a part of the question.
        labels = {fold_label(str(row.get("label"))) for row in source.rows()} if not self.questions else ()
        if (
            len(labels) > 1
            and not self.suggested
            and all(row.get("answer") != "reject" for row in source.rows())
        ):
            self.questions = ["label"]  # nothing was rejected, so only the labels can be learned
        elif self.suggested or len(labels) > 1:
            self.inputs = ["text", "span", "label"] if self.suggested else ["text", "label"]
        self.at = 0  # the place of the record that is being read
        self.votes: dict[str, dict[int, dict[str, Any]]] = {}  # by task and place
        for at, record in enumerate(source.rows()):
            with suppress(BadRow, *MISFITS):  # `read` reports it
                row = self._annotation(record)
                if "_task_hash" in record and not row.left_out:
                    given = {name: answer for name, answer in row.answers.items() if answer is not None}
                    self.votes.setdefault(self._task(record, row), {})[at] = given

    @staticmethod
    def recognises(source: Source) -> bool:
        signs = {"_input_hash", "_task_hash", "_view_id", "spans", "accept"}
        answers = {row.get("answer") for row in source.first_rows} - {None, ""}
        ours = bool(signs & source.fields) or ({"text", "label"} <= source.fields and "accept" in answers)
        return ours and bool(answers) and answers <= set(ANSWERS)

    def records(self, source: Source) -> Iterator[Fields]:
        for at, record in enumerate(source.rows()):
            self.at = at
            yield record

    def read(self, record: Fields) -> LayoutRow:
        row = self._annotation(record)
        votes = self.votes.get(self._task(record, row), {})
        if row.left_out or len(votes) < 2:
            return row
        if self.at != next(iter(votes)):
            return LayoutRow(row.columns, left_out=REPEATED)
        return LayoutRow(row.columns, agreed(list(votes.values())))

    def _task(self, record: Fields, row: LayoutRow) -> str:
        """The hash has 32 bits, so in a large export two tasks may share one."""
        return str([record.get("_task_hash"), *(row.columns.get(name) for name in self.inputs or ["text"])])

    def _annotation(self, record: Fields) -> LayoutRow:
        columns = {
            k: v for k, v in record.items() if k not in (*OWN, *self.questions) and not k.startswith("_")
        }
        answer, spans = record.get("answer"), nested(record.get("spans"), "spans") or []
        if self.suggested:
            start, end, label = span_of(spans[0])
            columns |= {"span": record["text"][start:end], "label": label}
        elif "label" in self.inputs:
            columns["label"] = record["label"]
        if answer not in ANSWERS[:2]:
            return LayoutRow(columns, left_out="their annotator skipped them.")
        if not self.questions:
            return LayoutRow(columns, {"answer": answer})
        if answer == "reject":
            return LayoutRow(columns, left_out="their annotator rejected them.")
        answers: dict[str, Any] = {name: nested(record.get(name), name) for name in self.questions}
        if "spans" in answers:
            answers["spans"] = marked_words(record["text"], [s for s in spans if s.get("answer") != "reject"])
        if chosen := answers.get("accept"):
            # An option's id may be a bare number, which tells the model less than its text.
            names = {option["id"]: option.get("text") for option in nested(record.get("options"), "") or ()}
            answers["accept"] = [id if isinstance(id, str) else names.get(id) or str(id) for id in chosen]
        return LayoutRow(columns, answers)
