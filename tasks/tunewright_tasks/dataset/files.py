"""The user's files as examples: each file's layout, its labels, and the rows that are marked bad."""

from itertools import islice
from pathlib import Path
from typing import Any

from tunewright import (
    BadRow,
    Example,
    ExampleFile,
    Layout,
    LeftOut,
    Message,
    Record,
    find_layout,
    fold_text,
    sound_rows,
    with_system_prompt,
)
from tunewright_tasks.dataset import answers
from tunewright_tasks.dataset.options import DatasetOptions


class Files:
    """The files that the task has opened."""

    def __init__(self, options: DatasetOptions) -> None:
        self.options = options
        self.labels: dict[str, str] = {}  # by their folded form
        self.marked_bad: dict[str, Example] = {}  # by id
        self._files: dict[str, ExampleFile] = {}
        self._layouts: dict[str, Layout] = {}  # by the name that the ids of a file's examples start with

    def open(self, source: str) -> ExampleFile:
        if source not in self._files:
            options = self.options
            scored = "min_score" in options.model_fields_set
            layout = find_layout(source, options.input, options.target, options.text, scored)
            name = source if Path(source).name in self._layouts else Path(source).name
            self._layouts[name] = layout
            labels = _find_labels(source, layout)
            self.labels = labels | self.labels

            def parse(row: dict[str, Any], number: int) -> Example | LeftOut:
                return self._example(f"{name}:{number}", row, layout)

            self._files[source] = ExampleFile(source, layout.format, parse, bool(labels), layout.notes)
        return self._files[source]

    def _example(self, id: str, row: dict[str, Any], layout: Layout) -> Example | LeftOut:
        record, least = layout.record(row), self.options.min_score
        if layout.score and record.score is None:
            return LeftOut("they have no score. `tunewright rank` gives them one.")
        target = record.target
        if self.labels and isinstance(target, str):
            target = self.labels.get(fold_text(target), target)
        messages = [_without_weight(message) for message in self.prompt(record)]
        if missing := [name for name in self.options.slices if name not in row]:
            raise BadRow(missing[0], "it is missing", "Fill it in, or take it out of -o slices.")
        slices = {name: str(row[name]) for name in self.options.slices}
        example = Example(id, messages, target, row, slices, record.cluster, record.tools)
        if record.score is None or record.score >= least:
            return example
        self.marked_bad[id] = example
        if layout.score in ("label", "kto_tag"):
            return LeftOut(f"their {layout.score} is false. Only a method such as KTO learns from them.")
        return LeftOut(f"their {layout.score} is below {least:g}, which -o min_score sets.")

    def record(self, example: Example) -> Record:
        return self._layouts[example.id.rpartition(":")[0]].record(example.row)

    def prompt(self, record: Record) -> list[Message]:
        return with_system_prompt(record.prompt, self.options.system_prompt if record.prompt else None)


def _find_labels(source: str, layout: Layout) -> dict[str, str]:
    def target(row: dict[str, Any], _: int) -> Any:
        plain = row.get(layout.target) if layout.target else None  # several times quicker than a record
        return plain if isinstance(plain, str) and plain[:1].isalnum() else layout.record(row).target

    first = list(islice(sound_rows(source, target), 500))
    if layout.format == "text" or not answers.mostly([answers.is_short(each) for each in first]):
        return {}
    return answers.label_spellings(sound_rows(source, target))


def _without_weight(message: Message) -> Message:
    return {k: v for k, v in message.items() if k != "weight"} if "weight" in message else message
