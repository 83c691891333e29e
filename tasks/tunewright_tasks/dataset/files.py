"""The user's files as examples: each file's format, its labels, and the rows that are marked bad."""

import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, cast

from tunewright import Context, Example, InputError, Message, Split
from tunewright.base.labels import MOST_LABELS
from tunewright.base.related import is_related, related_keys
from tunewright.base.text import fold_text, fold_value
from tunewright.chat.chat import with_system_prompt
from tunewright.data.cells import cell, cell_text, column_of, is_blank
from tunewright.data.columns import LABELS
from tunewright.data.detection import find_format, open_format
from tunewright.data.examples import ExampleFile, LeftOut
from tunewright.data.formats import ParsedRow, RowFormat
from tunewright.data.messages import without_weights
from tunewright.data.options import NONE, ColumnOptions
from tunewright.data.reader import Source, sound_rows
from tunewright.data.rows import BadRow, Fields, LeftOutRow, ReadOptions, fold_name
from tunewright.data.sources import SPLIT_WORDS
from tunewright.data.splits import split_sources, stored_split
from tunewright_tasks.dataset import answers, schemas
from tunewright_tasks.dataset.options import DatasetOptions

WHOLE_NUMBER = re.compile(r"(-?\d+)\.0+")

ROWS_OF_A_LABEL = 10
FEWEST_KEPT = 0.1  # of a label's rows, by a score that the user did not ask for


class Files:
    """The files that the task has opened."""

    def __init__(self, options: DatasetOptions, context: Context) -> None:
        self.options, self.context, self.settings = options, context, context.settings
        self.labels: dict[str, str] = {}  # by their folded form
        self._reading = ReadOptions(
            options.encoding, options.sheet, options.header, class_names=options.class_names
        )
        self._files: dict[str, ExampleFile] = {}
        self._formats: dict[str, RowFormat] = {}  # by the name that the ids of a file's examples start with
        self._marked_bad: dict[str, dict[str, Example]] = {}  # by source and id
        self._usual: dict[str, str] = {}  # the label that each target met so far stands for
        self._parsed: dict[int, tuple[object, ParsedRow]] = {}  # by the identity of rows that are held anyway
        self._keeping = False

    def open(self, source: str) -> ExampleFile:
        if source not in self._files:
            form = self._find_format(source)
            self._check_scores(source, form)
            name = source if Path(source).name in self._formats else Path(source).name
            repeated = any(other.roles == form.roles for other in self._formats.values())
            self._formats[name], self._marked_bad[source] = form, {}
            labels = self._find_labels(source, form)
            self.labels, self._usual = labels | self.labels, {}
            slices = {fold_text(column): "slices the results" for column in self.options.slices}
            roles = {c: slices.get(c, role) if role == "unused" else role for c, role in form.roles.items()}
            self._files[source] = ExampleFile(
                source,
                form.format,
                partial(self._example, source, name, form),
                bool(labels),
                form.notes,
                {} if repeated else roles,  # the splits of a dataset need one table between them
                form.reading,
                self._turns,
            )
        return self._files[source]

    def format(self, source: str) -> RowFormat:
        """The format of an open file."""
        return self._formats.get(source) or self._formats[Path(source).name]

    def read(self, file: ExampleFile, skip_bad_rows: bool) -> list[Example]:
        """All examples of an open file."""
        self._keeping = True
        try:
            return list(file.read(skip_bad_rows))
        finally:
            self._keeping = False

    def counterexamples(self, split: Split, splits: Mapping[Split, Sequence[Example]]) -> list[Example]:
        """The rows marked bad. Those of a held-out file stay with it, and others follow their relatives."""
        sources = split_sources(self.settings)
        bad = {side: list(self._marked_bad[source].values()) for side, source in sources.items()}
        for source in map(self.settings.locate, self.settings.more_data if "train" in bad else ()):
            bad["train"] += self._marked_bad[source].values()
        rest = bad.get("train", [])
        for side in ("test", "validation"):
            keys = related_keys([*splits.get(side, ()), *bad.get(side, ())])
            if side == split:
                return bad.get(side, []) + [example for example in rest if is_related(example, keys)]
            rest = [example for example in rest if not is_related(example, keys)]
        return rest

    def parse(self, example: Example) -> ParsedRow:
        if kept := self._parsed.get(id(example.row)):
            return kept[1]
        return self._formats[example.id.rpartition(":")[0]].parse(example.row)

    def marked_side(self, example: Example) -> Split | None:
        """The side that a column of the row's file gives it."""
        return _side(self._formats[example.id.rpartition(":")[0]], example.row)

    def prompt(self, parsed: ParsedRow) -> list[Message]:
        return with_system_prompt(parsed.prompt, self.options.system_prompt if parsed.prompt else None)

    def _find_format(self, source: str) -> RowFormat:
        options = self.options
        first = next(iter(Source(source, self._reading).first_rows), Fields())
        # Only the training file must have the columns that -o group and -o split_column name.
        trains = source == split_sources(self.settings).get("train")
        group = [name for name in options.group if trains or name == NONE or column_of(name) in first]
        if "label_source" in first and "messages" in first and "messages" not in options.input:
            # What `serve --record` wrote, whichever columns the file of the first training had.
            kept = options.model_dump(include={"min_score"}, exclude_unset=True)
            return find_format(source, ColumnOptions(group=group, **kept))
        split = options.split_column if trains or options.split_column in (NONE, *first) else None
        given = options.model_copy(update={"group": group, "split_column": split})
        like = next(iter(self._formats.values()), None)
        # A further training file may bring several labels a row. One that is held out changes no shape.
        teaches = source in map(self.settings.locate, self.settings.more_data)
        one_label = not teaches and self._has_one_label(like)
        return open_format(source, given, self._reading, self.context.layouts(), like, one_label)

    def _has_one_label(self, first: RowFormat | None) -> bool:
        """Whether the open files have one label for each row or, without training rows, the adapter has."""
        if first and (laid := first.reading.layout) and laid.targets:
            return [] not in laid.empty.values()
        if not (self.settings.data or self.options.shape) and self.settings.trained_shape == "label":
            return True
        lists = (label.startswith("[") or answers.SEPARATOR.search(label) for label in self.labels)
        return bool(self.labels) and not any(lists)

    def _find_labels(self, source: str, form: RowFormat) -> dict[str, str]:
        column = None if form.markup or form.reply_path or form.derived else form.target

        def target(row: dict[str, Any], _: int) -> Any:
            plain = row.get(column) if column else None  # several times quicker than a parsed
            if not (isinstance(plain, str) and plain[:1].isalnum() and plain not in ("NULL", "NaN")):
                return form.parse(row).target
            return cell_text(plain) if self.options.tidy_targets else plain

        targets = sound_rows(source, target, form.reading)
        first = list(islice(targets, 500))
        if form.format == "text" or not answers.mostly([answers.is_short(each) for each in first]):
            return {}
        mixed = self.options.strict and any(_whole(t) != t and _whole(t) in first for t in first)
        every = chain(first, targets)
        counts = answers.count_labels(map(_whole, every) if mixed else every)
        if len(counts) > MOST_LABELS and not self._are_many_labels(source, form, counts):
            return {}
        labels = {fold_text(label): label for label in counts}
        return {
            k: v
            for k, v in labels.items()
            if _whole(k) == k or _whole(k) not in labels or not self.options.strict
        }

    def _are_many_labels(self, source: str, form: RowFormat, counts: Counter[str]) -> bool:
        """Short answers to open questions repeat too, and must not be held to those that were seen."""
        if self.options.many_labels is not None or not answers.are_labels(counts):
            return bool(self.options.many_labels)
        if self.options.shape or answers.are_label_sets(counts):
            return self.options.shape == ["label"]
        if fold_name(form.target or "") in LABELS or counts.total() >= ROWS_OF_A_LABEL * len(counts):
            return True
        raise InputError(
            f"{source} has {len(counts):,} different answers that repeat, and over {MOST_LABELS:,} are not "
            "taken for labels unasked. To hold replies to them, add -o many_labels=true; for free text, "
            "add -o many_labels=false."
        )

    def _example(
        self, source: str, name: str, form: RowFormat, row: dict[str, Any], number: int
    ) -> Example | LeftOut:
        if isinstance(row, LeftOutRow):
            return LeftOut(row.reason)
        _side(form, row)
        parsed, least = form.parse(row), self.options.min_score
        if form.score and parsed.score is None:
            return LeftOut("they have no score. `tunewright rank` gives them one.")
        target = parsed.target
        if self.labels and isinstance(target, str):
            target = self._usual.get(target) or self._label(target)
        if self.options.tidy_targets and parsed.reply and not parsed.rejected:
            target = schemas.tidied(target)
        messages = without_weights(self.prompt(parsed))
        slices = {column: _slice(row, column) for column in self.options.slices}
        ids = form.group_ids(row)
        cluster = None if ids is None else parsed.cluster
        example = Example(f"{name}:{number}", messages, target, row, slices, cluster, parsed.tools, ids)
        if self._keeping:
            self._parsed[id(row)] = row, parsed
        if parsed.score is None or parsed.score >= least:
            return example
        self._marked_bad[source][example.id] = example
        if form.score in ("label", "kto_tag") and parsed.score in (-1, 0):
            return LeftOut(f"their {form.score} is false. Only a method such as KTO learns from them.")
        return LeftOut(f"their {form.score} is below {least:g}, which -o min_score sets.")

    def _label(self, target: str) -> str:
        whole = self.labels.get(_whole(target)) if self.options.strict else None
        if label := whole or self.labels.get(fold_text(target)):
            self._usual[target] = label
        return label or target

    def _check_scores(self, source: str, form: RowFormat) -> None:
        """The default threshold is for a reply's quality, from 0 to 1. Episodes have their task's scale."""
        given = "min_score" in self.options.model_fields_set
        if given or not (form.score and self.options.strict) or form.format == "episodes":
            return
        parsed = sound_rows(source, lambda row, _: form.parse(row), form.reading)
        scored = [(row.target, row.score) for row in parsed if row.score is not None]
        scores = {score for _, score in scored} - {-1}  # -1 is a thumb down
        low, high = min(scores, default=0), max(scores, default=0)
        if low < 0 or high > 1:
            raise InputError(
                f"The scores of {source} run from {low:g} to {high:g}, and the default threshold is for 0 to "
                f"1. Give the least score to learn from, as in -o min_score={low + 0.75 * (high - low):.2g}, "
                f"or learn from every row with -o min_score={low:g}."
            )
        # What Tunewright scored, or the user named, is known to mark quality.
        ours = form.format == "trajectory" or {"isscored", "label_source"} & set(form.roles)
        trained = stored_split(self.settings) and source == split_sources(self.settings).get("train")
        if form.score != "score" or self.options.score or ours or trained:
            return
        least = self.options.min_score
        kept = Counter(fold_value(target) for target, score in scored if score >= least)
        for label, rows in answers.count_labels(target for target, _ in scored).items():
            if rows > 1 and answers.is_short(label) and kept[fold_text(label)] < FEWEST_KEPT * rows:
                raise InputError(
                    f"The column 'score' of {source} is below {least:g} in {rows - kept[fold_text(label)]:,} "
                    f"of the {rows:,} rows of '{label}', so it may not mark how good a reply is. To learn "
                    "from every row, add -o unused=score; to leave those rows out, add -o score=score."
                )

    def _turns(self, example: Example) -> list[Message]:
        parsed = self.parse(example)
        if parsed.text is not None:
            return [{"role": "text", "content": parsed.text}]
        tools = [{"role": "tools", "content": json.dumps(parsed.tools, ensure_ascii=False)}] * bool(
            parsed.tools
        )
        reply = [
            m | {"content": example.target} if m["content"] == parsed.target else m for m in parsed.reply
        ]
        return [*tools, *self.prompt(parsed), *reply, *(m | {"role": "rejected"} for m in parsed.rejected)]


def _whole(target: Any) -> Any:
    """pandas writes the label 1 as 1.0 in a column where a value was missing."""
    number = WHOLE_NUMBER.fullmatch(target) if isinstance(target, str) else None
    return number[1] if number else target


def _side(form: RowFormat, row: Mapping[str, Any]) -> Split | None:
    if not form.split or is_blank(word := cell(row, form.split)):
        return None
    if (side := SPLIT_WORDS.get(fold_name(str(word)))) is None:
        remedy = "Write train, validation or test, or add -o split_column=none."
        raise BadRow(form.split, f"{word!r} is not a split", remedy)
    return cast(Split, side)


def _slice(row: Mapping[str, Any], column: str) -> str:
    if column not in row:
        raise BadRow(column, "it is missing", "Fill it in, or take it out of -o slices.")
    return str(row[column])
