"""Prodigy's tasks. `answer` is the target where the question was yes or no, and else marks the good rows."""

from typing import Any

from tunewright.base.text import fold_label
from tunewright.data.cells import nested
from tunewright.data.rows import Fields
from tunewright.dataset import Layout, LayoutRow, Source
from tunewright_plugins.layouts.annotations import marked_words, span_of

ANSWERS = ("accept", "reject", "ignore")
OWN = (
    *("answer", "accept", "options", "label", "spans", "tokens", "relations", "user_input"),
    *("config", "versions", "sessions", "score", "priority", "flagged", "view_id", "html"),
)
SUGGESTED_SPANS = ("ner", "spans", "pos")  # views that ask about one span, so that others are unmarked


class Prodigy(Layout):
    def __init__(self, source: Source) -> None:
        rows = source.first_rows
        self.suggested = any(row.get("_view_id") in SUGGESTED_SPANS for row in rows)
        manual = "spans" in source.fields or any(str(row.get("_view_id")).endswith("manual") for row in rows)
        # In a question about the whole text, spans only show which pattern matched.
        manual &= not all(row.get("_view_id") == "classification" for row in rows)
        self.questions: list[str] = [name for name in ("accept", "user_input") if name in source.fields]
        self.questions += ["spans"] * (manual and not self.suggested)
        # Where the rows ask about different labels, the label is a part of the question.
        labels = {fold_label(str(row.get("label"))) for row in source.rows()} if not self.questions else ()
        if self.suggested or len(labels) > 1:
            self.inputs = ["text", "span", "label"] if self.suggested else ["text", "label"]

    @staticmethod
    def recognises(source: Source) -> bool:
        signs = {"_input_hash", "_task_hash", "_view_id", "spans", "accept"}
        answers = {row.get("answer") for row in source.first_rows} - {None, ""}
        ours = bool(signs & source.fields) or ({"text", "label"} <= source.fields and "accept" in answers)
        return ours and bool(answers) and answers <= set(ANSWERS)

    def read(self, record: Fields) -> LayoutRow:
        columns = {k: v for k, v in record.items() if k not in OWN and not k.startswith("_")}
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
