"""`data check`: one pass over a file, which keeps a few bytes of each row."""

import random
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tunewright.base.episodes import Example
from tunewright.data.examples import ExampleFile, LeftOut, describe_left_out
from tunewright.data.reader import Problem
from tunewright.data.survey import Survey
from tunewright.host.registry import Registry
from tunewright.operations.inspection.opening import open_file, opened
from tunewright.operations.inspection.tokens import token_report

FORMAT_VERSION = 1
MOST_PROBLEMS = 1000
MOST_TOKENIZED = 10_000


@dataclass
class Findings:
    rows: int = 0
    bad_rows: int = 0
    problems: list[Problem] = field(default_factory=list)
    survey: Survey = field(default_factory=Survey)
    labels: Counter[str] = field(default_factory=Counter)
    left_out: Counter[str] = field(default_factory=Counter)
    notes: list[str] = field(default_factory=list)
    sample: list[Example] = field(default_factory=list)
    first: Example | None = None


def examine(file: ExampleFile, sample_size: int = 0) -> Findings:
    found, draw = Findings(), random.Random(0)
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
            found.first = found.first or parsed
            if (label := file.label(parsed)) is not None:
                found.labels[label] += 1
            if len(found.sample) < sample_size:
                found.sample.append(parsed)
            elif sample_size and (slot := draw.randrange(len(found.survey))) < sample_size:
                found.sample[slot] = parsed
    found.notes += [*file.notes, *describe_left_out(found.left_out), *found.survey.warnings(found.labels)]
    return found


def check_data(
    source: str | Path,
    *,
    against: str | Path | None = None,
    max_tokens: int | None = None,
    registry: Registry | None = None,
    **values: Any,
) -> dict[str, Any]:
    """Look for faults in a data file, and return the findings that `data check --json` prints.

    Keywords are the fields of `Settings`. With `model`, token lengths are reported too.
    """
    with opened(source, values, registry) as (job, file):
        other = open_file(job, against) if against else None
        found = examine(file, MOST_TOKENIZED if job.settings.model else 0)
        report: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "task": job.name,
            "format": file.format,
            "columns": dict(file.columns),
            "first_row": file.turns(found.first) if found.first else [],
            "rows": found.rows,
            "usable": len(found.survey),
            "bad_rows": found.bad_rows,
            "duplicates": found.survey.duplicates(),
            "near_duplicates": found.survey.near_duplicates(),
            "labels": dict(found.labels.most_common()),
            "problems": [_entry(problem) for problem in found.problems],
            "warnings": found.notes,
        }
        if other:
            report |= _overlap(file, found, other, examine(other))
        if found.sample:
            report["tokens"] = token_report(job, found.sample, max_tokens, found.notes)
        return report


def _entry(problem: Problem) -> dict[str, Any]:
    place = {"file": str(problem.file), "row": problem.row, "line": problem.line}
    return place | {"field": problem.error.field, "reason": str(problem.error), "message": str(problem)}


def _overlap(file: ExampleFile, ours: Findings, other: ExampleFile, theirs: Findings) -> dict[str, Any]:
    """Count the prompts that two files share.

    They are counted in the smaller file, which is the one to evaluate on, so the order does not matter.
    """
    sides = [(file.source, ours.survey), (other.source, theirs.survey)]
    (small, few), (large, many) = sorted(sides, key=lambda side: len(side[1]))
    if leaked := int(few.shared_with(many).sum()):
        ours.notes.append(
            f"{leaked:,} of the {len(few):,} rows of {small} have a prompt that is also in {large}. "
            "A model trained on one would score too well on the other."
        )
    if theirs.problems:
        ours.notes.append(
            f"Bad rows that were not compared: {theirs.bad_rows:,}. First: {theirs.problems[0]}"
        )
    return {"overlap": leaked, "overlap_of": len(few), "overlap_in": small}
