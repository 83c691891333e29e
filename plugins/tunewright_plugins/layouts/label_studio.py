"""Label Studio's exports. Predictions and drafts are no answers."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from tunewright.data import columns
from tunewright.data.cells import is_blank, nested
from tunewright.data.rows import BadRow, Fields, TableRow, fold_name
from tunewright.dataset import Layout, LayoutRow, Source
from tunewright_plugins.layouts.annotations import REPEATED, agreed, marked_words

UNANNOTATED = "they are cancelled, or have no annotation."
OWN = ("annotator", "annotation_id", "created_at", "updated_at", "lead_time", "was_cancelled", "agreement")
VALUES = ("choices", "labels", "hypertextlabels", "taxonomy", "rating", "number", "datetime", "text")


class LabelStudio(Layout):
    @staticmethod
    def recognises(source: Source) -> bool:
        rows = [row for row in source.first_rows if isinstance(row.get("data"), dict)]
        given = [each for row in rows for each in _annotations(row)]
        unannotated = bool(rows) and {"annotations", "project"} <= source.fields
        return all("result" in each for each in given) if given else unannotated

    def read(self, record: Fields) -> LayoutRow:
        data = {"id": record.get("id"), **record["data"]}
        done = [
            each for each in _annotations(record) if not (each.get("was_cancelled") or each.get("skipped"))
        ]
        annotations = []
        for annotation in [each for each in done if each.get("ground_truth")] or done:
            regions = defaultdict(list)
            for result in (result for result in annotation["result"] if result["type"] != "relation"):
                regions[result["from_name"]].append(result["value"])
            annotations.append({name: _answer(values, data) for name, values in regions.items()})
        return LayoutRow(data, agreed(annotations), None if done else UNANNOTATED)


class LabelStudioTable(Layout):
    """It has a row for each annotation, in which the task's data and the answers stand side by side."""

    def __init__(self, source: Source) -> None:
        self.questions = _questions(source)
        self.tasks: dict[Any, dict[Any, dict[str, Any]]] = defaultdict(dict)  # by task and annotation
        for row in source.rows():
            with suppress(BadRow, LookupError, TypeError, ValueError):  # `read` reports it
                if _is_annotated(row):
                    self.tasks[self._task(row)][row["annotation_id"]] = self._answers(row)

    @staticmethod
    def recognises(source: Source) -> bool:
        return {"annotation_id", "annotator"} <= source.fields and bool(
            source.fields & {"lead_time", "created_at"}
        )

    def read(self, record: Fields) -> LayoutRow:
        data = self._data(record)
        if not _is_annotated(record):
            return LayoutRow(data, left_out=UNANNOTATED)
        own = {record["annotation_id"]: self._answers(record)}
        annotations = self.tasks.get(self._task(record), own)
        if record["annotation_id"] != next(iter(annotations)):
            return LayoutRow(data, left_out=REPEATED)
        return LayoutRow(data, agreed(list((annotations | own).values())))

    def _data(self, row: Fields) -> dict[str, Any]:
        return {key: value for key, value in row.items() if fold_name(key) not in (*OWN, *self.questions)}

    def _task(self, row: Fields) -> int:
        return hash(str(self._data(row)))

    def _answers(self, row: Fields) -> dict[str, Any]:
        cells = {name: _regions(row[name]) for name in self.questions if not is_blank(row.get(name))}
        return {k: v if isinstance(v, str | int | float) else _answer(v, row) for k, v in cells.items()}


def _annotations(task: Fields) -> list[Any]:
    return task.get("annotations") or task.get("completions") or []


def _is_annotated(row: Fields) -> bool:
    return not is_blank(row.get("annotation_id")) and str(row.get("was_cancelled")).lower() != "true"


def _questions(source: Source) -> list[str]:
    """The columns that may hold answers. JSON-MIN puts them after `id`, and a table sorts all by name."""
    names: dict[str, int] = defaultdict(int)
    after_id: set[str] = set()
    for row in source.rows():
        keys = [key for key in map(fold_name, row) if key not in OWN]
        for key in keys:
            names[key] += len(value) if isinstance(value := row[key], str) and value[:1] not in "[{" else 0
        if not isinstance(row, TableRow) and "id" in keys[1:] and keys != sorted(keys):
            after_id.update(keys[keys.index("id") + 1 :])
    asked = {*columns.INPUTS, *columns.CONTEXTS}.intersection(names) or {max(names, key=names.__getitem__)}
    data = {*asked, *columns.METADATA, *columns.TITLES, *filter(columns.GROUP_ID.fullmatch, names)}
    return [name for name in names if (name in after_id if after_id else name not in data)]


def _regions(cell: Any) -> Any:
    """A lone choice or text stands bare. Any other answer is one region or a list of them."""
    with suppress(BadRow):
        found = nested(cell, "")
        regions = found if isinstance(found, list) else [found]
        if all(isinstance(region, dict) and set(region) & set(VALUES) for region in regions):
            return regions
    return [{"choices": cell}] if isinstance(cell, list) else cell


def _answer(regions: Iterable[Mapping[str, Any]], data: Mapping[str, Any]) -> Any:
    """One question's answer, from the `value` of each of its results."""
    regions = list(regions)
    kind = next((kind for kind in VALUES if kind in regions[0]), None)
    if kind is None:
        raise ValueError(f"only annotations of text can be learned, and this has {', '.join(regions[0])}")
    if "start" in regions[0] and kind in ("labels", "hypertextlabels"):
        return _entities(regions, kind, data)
    values = [region[kind] for region in regions]
    if kind == "text":
        return "\n".join(line for lines in values for line in lines)
    if kind in ("rating", "number", "datetime"):
        return values[0]
    picked = (label for labels in values for label in labels)
    return list(dict.fromkeys(" > ".join(label) if isinstance(label, list) else label for label in picked))


def _entities(regions: list[Mapping[str, Any]], kind: str, data: Mapping[str, Any]) -> dict[str, list[str]]:
    """A region's own copy of its words comes first, as offsets count in units that differ by version."""
    entities: dict[str, list[str]] = {}
    for region in sorted(regions, key=lambda region: (region["start"], region["end"])):
        for label in region[kind]:
            if not (words := str(region.get("text") or "").strip()):
                text = data.get("text") or max((v for v in data.values() if isinstance(v, str)), key=len)
                [words] = marked_words(text, [[region["start"], region["end"], label]])[label]
            entities.setdefault(label, []).append(words)
    return entities
