"""The questions about a file that can be read in two ways, with the flags for each sensible reading."""

import re
import shlex
from collections.abc import Sequence
from statistics import fmean

from tunewright.base.errors import InputError
from tunewright.data import columns
from tunewright.data.rows import fold_name
from tunewright.data.sample import Sample, reads_as_words
from tunewright.data.targets import one_hot_columns

MOST_READINGS = 4
# What tools record about a row, which is neither asked nor answered.
BOOKKEEPING = re.compile(
    r"(.*_)?(id|key|hash|at|by|date|time|created|updated|status|annotator|author|reporter|assignee|project)"
    r"|_.*|.*#\d+"
)
SQL = re.compile(r"\s*(select|with)\b.*\bfrom\b", re.IGNORECASE | re.DOTALL)
DATE = re.compile(r"\d{1,4}[-/.]\w{1,3}[-/.]\d{1,4}\b")


class UnknownFormat(InputError):
    """The columns fit no format, or more than one."""


def unclear(
    sample: Sample,
    why: str,
    inputs: Sequence[str] = (),
    targets: Sequence[str] = (),
    *,
    text: str = "",
    alone: str = "",
    options: Sequence[str] = (),
) -> UnknownFormat:
    """The question. Where the caller has no `inputs` or `targets` to offer, the cells suggest them."""
    choices = f" -o choices={quoted(','.join(options))}" if options else ""
    readings = [flags + choices for flags in _readings(sample, inputs, targets, alone)]
    plain = f", or train on the text alone with -o text={text}" if text else ""
    hint = "" if inputs else " The rows of another task need its --task."
    return UnknownFormat(
        f"{sample.source} has the columns {', '.join(sample.every_name[:20]) or '(none)'}, and {why}. "
        f"Name them, as in {', or '.join(readings)}{plain}.{hint}"
    )


def likely_targets(sample: Sample, inputs: Sequence[str]) -> list[str]:
    """The columns with a few repeated values or, failing that, any that may be an answer."""
    names = [name for name in _candidates(sample) if name not in inputs]
    marks = one_hot_columns(sample, names)
    few = [name for name in names if name not in marks and not sample.varies(name)]
    unique = [name for name in names if not sample.mostly(name, lambda v: re.fullmatch(r"\D*\d+", str(v)))]
    return ([",".join(marks)] * bool(marks) + few or unique[::-1] or names)[:MOST_READINGS]


def check_header(sample: Sample, answered: bool = True) -> None:
    """Stop if a table's first line reads like the rows below it."""
    cells = {name: cell for cell in sample.header if (name := fold_name(cell)) in sample.every_name}
    worded = {name: cell for name, cell in cells.items() if reads_as_words(cell) and sample.is_prose(name)}
    recurs = any(
        name in (fold_name(str(value)) for value in sample.values(name))
        for name in cells.keys() - worded.keys()
        if not sample.is_prose(name)
    )
    sentence = any(len(cell.split()) > 3 or (len(cell) > 8 and " " not in cell) for cell in worded.values())
    if columns.FAMILIAR.intersection(cells):
        doubtful = recurs and sentence
    else:
        doubtful = bool(worded) and (recurs or sentence or len(cells) == 1)
    if not doubtful:
        return
    places = {fold_name(cell): f"column_{at}" for at, cell in enumerate(sample.header, 1)}
    rows = [{places.get(name, name): value for name, value in row.items()} for row in sample.rows]
    numbered = Sample(sample.source, rows, (), sample.strict)
    text = max((places[name] for name in worded), key=lambda name: _length(numbered, name))
    readings = _readings(numbered, [text], ()) if answered and len(cells) > 1 else [f"-o input={text}"]
    flags = ", or ".join(f"-o header=false {flags}" for flags in readings)
    raise UnknownFormat(
        f"The first line of {sample.source} ({' | '.join(sample.header)[:80]!r}) reads like a row, and not "
        f"like the names of columns. To read it as one, add {flags}."
        + ("" if recurs else " If it does name them, add -o header=true.")
    )


def check_repeated(sample: Sample, named: Sequence[str], settled: bool) -> None:
    """Columns may share a name, unless that name is to be used. `settled`: input and target are named."""
    for name, copies in sample.repeated.items():
        if name in map(fold_name, named):
            raise InputError(
                f"{len(copies)} columns of {sample.source} are called '{name}'. "
                f"Write {' or '.join(map(quoted, copies))}."
            )
        if name in columns.FAMILIAR - sample.aside and not settled:
            raise unclear(sample, f"{len(copies)} of them are called '{name}'")


def quoted(name: str) -> str:
    return name if re.fullmatch(r"[\w.,]+", name) else shlex.quote(name)


def _readings(sample: Sample, inputs: Sequence[str], targets: Sequence[str], alone: str = "") -> list[str]:
    inputs = inputs or _likely_input(sample, targets[:1])
    # Beside a question, a column called `query` may be its answer.
    if {"query", "question"} <= {*inputs, *targets} and sample.mostly("query", lambda v: SQL.match(str(v))):
        inputs, targets = [name for name in (*inputs, "question") if name != "query"], ["query"]
        inputs = list(dict.fromkeys(inputs))
    return [
        f"-o input={quoted(read)} -o target={quoted(_text_path(sample, target))}"
        for read in filter(None, [",".join(inputs) or "COLUMN", alone])
        for target in targets or (inputs and likely_targets(sample, inputs)) or ["COLUMN"]
    ]


def _likely_input(sample: Sample, targets: Sequence[str]) -> list[str]:
    """The first column of prose that is not much shorter than the longest."""
    texts = [
        name
        for name in _candidates(sample)
        if name not in targets and sample.mostly(name, lambda v: isinstance(v, str) and v[0] not in "[{")
    ]
    texts = list(filter(sample.is_prose, texts)) or list(filter(sample.varies, texts))
    longest = max((_length(sample, name) for name in texts), default=0)
    return [name for name in texts if 2 * _length(sample, name) >= longest][:1]


def _candidates(sample: Sample) -> list[str]:
    """The columns that say something of a row. The first may be unnamed for want of a header."""
    first = ["column_1"] if "column_1" in sample.common and not sample.header else []
    return [
        name
        for name in [*first, *sample.others()]
        if not BOOKKEEPING.fullmatch(name)
        and len(set(map(str, sample.values(name)))) > (len(sample.rows) > 2)
        and not sample.mostly(name, lambda value: len(str(value)) < 35 and DATE.match(str(value)))
    ]


def _length(sample: Sample, name: str) -> float:
    return fmean(len(str(value)) for value in sample.values(name))


def _text_path(sample: Sample, name: str) -> str:
    """The path to the answer in a column such as SQuAD's `answers`, which holds more than that."""
    paths = (f"{name}.{path}" for path in ("text.0", "0.text", "text") if name.startswith("answer"))
    return next((path for path in paths if sample.mostly(path, lambda v: isinstance(v, str))), name)
