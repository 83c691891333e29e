"""`data check` and `data convert`: one pass over a file, as the task that reads it sees it."""

import math
import random
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import groupby, islice
from pathlib import Path
from typing import Any

import numpy as np

from tunewright.base.episodes import Example
from tunewright.base.errors import InputError
from tunewright.base.related import find_groups, related_keys, related_rows
from tunewright.base.settings import Settings
from tunewright.chat.chat import with_system_prompt
from tunewright.chat.template import Template
from tunewright.compute.policy import Row
from tunewright.data.advice import UnknownFormat
from tunewright.data.examples import ExampleFile, LeftOut, Survey, describe_left_out
from tunewright.data.reader import Problem
from tunewright.data.roles import SPLIT_ROLE
from tunewright.host.context import Context
from tunewright.host.job import Job
from tunewright.host.registry import Registry
from tunewright.operations.keywords import open_context
from tunewright.operations.notebook import Rows, reads_rows, stored_inputs
from tunewright.play.shape import Shape
from tunewright.train.encoding import weighted_rows, whole_answers

FORMAT_VERSION = 1
MOST_PROBLEMS = 1000
MOST_TOKENIZED = 10_000
MOST_GROUPED = 20_000  # rows, which are held in memory


@contextmanager
def opened(
    source: str | Path, values: Mapping[str, Any], registry: Registry | None
) -> Iterator[tuple[Job, ExampleFile]]:
    """Open a file with its task: the named one, else `dataset`, else any task that can read the rows."""
    with open_context({**values, "data": str(source)}, str(source), registry) as context:
        job, settings, registry = Job(context), context.settings, context.registry
        try:
            file = open_file(job, source)
        except UnknownFormat:
            # Tasks with libraries of their own take seconds to import, and are used only when named.
            light = [e.plugin.name for e in registry.entries if e.kind == "task" and not e.plugin.requires]
            names = [] if settings.task else light
            task = next((name for name in names if _reads(name, settings, registry)), None)
            if task is None:
                raise
        else:
            yield job, file
            return
    with opened(source, {**values, "task": task}, registry) as found:
        yield found


def open_file(job: Job, source: str | Path) -> ExampleFile:
    if not hasattr(job.task, "open_file"):
        raise InputError(f"The task '{job.name}' reads no data files. Leave --task out.")
    file: ExampleFile = job.task.open_file(str(source))
    return file


def _reads(task: str, settings: Settings, registry: Registry) -> bool:
    with suppress(InputError), Context(settings.model_copy(update={"task": task}), registry) as context:
        file = open_file(Job(context), str(settings.data))
        return not all(isinstance(row, Problem) for row in islice(file.scan(), 20))
    return False


@dataclass
class Findings:
    shape: Shape | None = None
    rows: int = 0
    bad_rows: int = 0
    problems: list[Problem] = field(default_factory=list)
    survey: Survey = field(default_factory=Survey)
    labels: Counter[str] = field(default_factory=Counter)
    left_out: Counter[str] = field(default_factory=Counter)
    notes: list[str] = field(default_factory=list)
    sample: list[Example] = field(default_factory=list)
    start: list[Example] = field(default_factory=list)  # the first of the usable rows


def examine(file: ExampleFile, sample_size: int = 0, kept: float = 0) -> Findings:
    found, draw = Findings(shape=file.find_shape()), random.Random(0)
    for parsed in file.scan(found.notes.append):
        found.rows += 1
        if isinstance(parsed, Problem):
            found.bad_rows += 1
            if found.bad_rows <= MOST_PROBLEMS:
                found.problems.append(parsed)
        elif isinstance(parsed, LeftOut):
            found.left_out[parsed.reason] += 1
        else:
            found.survey.add(parsed)
            if len(found.start) < kept:
                found.start.append(parsed)
            if found.shape:
                found.labels.update(found.shape.labels_of(parsed.target))
            elif (label := file.label(parsed)) is not None:
                found.labels[label] += 1
            if len(found.sample) < sample_size:
                found.sample.append(parsed)
            elif sample_size and (slot := draw.randrange(len(found.survey))) < sample_size:
                found.sample[slot] = parsed
    found.notes += [*file.notes, *describe_left_out(found.left_out), *found.survey.warnings(found.labels)]
    return found


@reads_rows
def check_data(
    source: Rows,
    *,
    against: Rows = None,
    max_tokens: int | None = None,
    registry: Registry | None = None,
    **values: Any,
) -> dict[str, Any]:
    """Look for faults in a data file, and return the findings that `data check --json` prints.

    Keywords are the fields of `Settings`. With `model`, token lengths are reported too.
    """
    with opened(source, values, registry) as (job, file):
        other = open_file(job, against) if against else None
        found = examine(
            file, MOST_TOKENIZED if job.settings.model else 0, math.inf if other else MOST_GROUPED
        )
        groups = find_groups(found.start)
        report: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "task": job.name,
            "format": file.format,
            "layout": file.layout,
            "shape": found.shape and found.shape.name,
            "shape_reason": found.shape and found.shape.reason,
            "columns": dict(file.columns),
            "first_row": file.turns(found.start[0]) if found.start else [],
            "rows": found.rows,
            "usable": len(found.survey),
            "bad_rows": found.bad_rows,
            "duplicates": found.survey.duplicates(),
            "near_duplicates": found.survey.near_duplicates(),
            "groups": {"rows": len(found.start), "groups": len(groups.members), "by": dict(groups.reasons)},
            "labels": dict(found.labels.most_common()),
            "problems": [_entry(problem) for problem in found.problems],
            "warnings": found.notes,
        }
        if other:
            report |= _overlap(file, found, other, examine(other, kept=math.inf))
        if found.sample:
            report["tokens"] = token_report(job, found.sample, max_tokens, found.notes)
        return report


def _entry(problem: Problem) -> dict[str, Any]:
    place = {"file": str(problem.file), "row": problem.row, "line": problem.line}
    return place | {"field": problem.error.field, "reason": str(problem.error), "message": str(problem)}


def _overlap(file: ExampleFile, ours: Findings, other: ExampleFile, theirs: Findings) -> dict[str, Any]:
    """Count the rows that have a relative in the other file.

    They are counted in the smaller file, which is the one to evaluate on, so the order does not matter.
    """
    sides = [(file.source, ours.start), (other.source, theirs.start)]
    (small, few), (large, many) = sorted(sides, key=lambda side: len(side[1]))
    if leaked := sum(related_rows(few, related_keys(many))):
        ours.notes.append(
            f"{leaked:,} of the {len(few):,} rows of {small} are also in {large}, or related to a row there. "
            "A model trained on one would score too well on the other."
        )
    if theirs.problems:
        ours.notes.append(
            f"Bad rows that were not compared: {theirs.bad_rows:,}. First: {theirs.problems[0]}"
        )
    return {"overlap": leaked, "overlap_of": len(few), "overlap_in": small}


def token_report(
    job: Job, examples: Sequence[Example], max_tokens: int | None, warnings: list[str]
) -> dict[str, Any]:
    template = job.context.template()
    limit = min(max_tokens or template.context_length, template.context_length)
    lengths = []
    trained = cut = emptied = lost = 0
    shown: Row | None = None
    for example in examples:
        demonstration = job.task.demonstration(example)
        rows = weighted_rows(template, demonstration, job.settings.system_prompt) if demonstration else []
        rows = rows or [Row(template.prompt(example.messages, example.tools)[0], ())]
        kept = [whole_answers(row, limit) for row in rows]
        before, after = (sum(len(row.targets) for row in each) for each in (rows, kept))
        lengths.append(max(len(row.tokens) for row in rows))
        trained, lost = trained + after, lost + before - after
        cut += 0 < after < before
        emptied += lengths[-1] > limit and not after
        shown = shown or kept[-1]
    assert shown is not None
    if cut:
        warnings.append(
            f"{cut:,} of {len(examples):,} rows are trained only as far as {limit:,} tokens allow."
        )
    if emptied:
        warnings.append(
            f"{emptied:,} of {len(examples):,} rows have no whole answer within {limit:,} tokens."
        )
    shortest, median, p95, longest = map(int, np.percentile(lengths, [0, 50, 95, 100], method="higher"))
    return {
        "model": job.context.model_name(),
        "rows": len(examples),
        **{"min": shortest, "median": median, "p95": p95, "max": longest},
        **{"total": sum(lengths), "trained": trained},
        **{"limit": limit, "rows_cut": cut, "rows_dropped": emptied, "trained_tokens_lost": lost},
        "example": _spans(template, shown),
    }


def _spans(template: Template, row: Row) -> list[dict[str, Any]]:
    targets = set(row.targets)
    return [
        {"text": template.decode([token for _, token in run]), "trained": trained}
        for trained, run in groupby(enumerate(row.tokens), key=lambda entry: entry[0] in targets)
    ]


def convert_data(
    source: Rows, *, registry: Registry | None = None, **values: Any
) -> Iterator[dict[str, Any]]:
    """Convert a data file to rows with OpenAI-style `messages`. Keywords are the fields of `Settings`."""
    with (
        stored_inputs({"source": source}, None, registry) as (stored, registry),
        opened(stored["source"], values, registry) as (job, file),
    ):
        for example in file.read(job.settings.skip_bad_rows):
            yield chat_row(job, example, file.format == "preference") | _provenance(example, file)


def _provenance(example: Example, file: ExampleFile) -> dict[str, Any]:
    """What the split and the report need of a row: its ids and side, who labelled it, and any audit."""
    marks = ("label_source", "judged_by", "metadata") if "label_source" in example.row else ()
    kept = {key: example.row[key] for key in marks if key in example.row}
    if column := next((name for name, role in file.columns.items() if role == SPLIT_ROLE), None):
        kept["split"] = example.row.get(column)
    return dict(example.group_ids or {}) | kept


def chat_row(job: Job, example: Example, paired: bool = False) -> dict[str, Any]:
    """An example as a row of a chat file."""
    demonstration = job.task.demonstration(example)
    if demonstration and demonstration.text is not None:
        return {"messages": [{"role": "assistant", "content": demonstration.text}]}
    shown = demonstration or example
    row: dict[str, Any] = {"messages": with_system_prompt(shown.messages, job.settings.system_prompt)}
    if shown.tools:
        row["tools"] = list(shown.tools)
    if paired and (pair := job.task.preference(example)):
        # A demonstration may respell the reply, and the two would then be read back as two turns.
        row["messages"] = with_system_prompt([*pair.prompt, *pair.chosen], job.settings.system_prompt)
        row |= {"chosen": list(pair.chosen), "rejected": list(pair.rejected)}
    return row
