"""What the layouts of labelling tools share: spans as words, and one answer from several annotators."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from statistics import median_low
from typing import Any

from tunewright.base.labels import MOST_LABEL_WORDS
from tunewright.data.examples import LeftOut

REPEATED = "they annotate a task again, and count as votes on its answer."
Entities = dict[str, list[str]]


def marked_words(text: str, spans: Iterable[Any]) -> Entities:
    """The words of each type, in the order of the text."""
    if not isinstance(text, str):
        raise ValueError("it has no text")
    found: Entities = {}
    for start, end, kind in sorted(set(map(span_of, spans))):
        if not (0 <= start < end <= len(text) and (words := text[start:end].strip())):
            raise ValueError(f"the span from {start} to {end} marks no words of its {len(text)} characters")
        found.setdefault(kind, []).append(words)
    return found


def span_of(span: Any) -> tuple[int, int, str]:
    """The start, end and type of a span, as any of the tools writes it."""
    match span:
        case (
            [start, end, str(kind)]
            | {"start": start, "end": end, "label": str(kind)}
            | {"start_offset": start, "end_offset": end, "label": str(kind)}
        ):
            return int(start), int(end), kind.strip()
    raise ValueError(f"{span!r:.60} is no span with a start, an end and a label")


def agreed(annotations: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """For each question, the answer that most annotations give."""
    questions = dict.fromkeys(name for each in annotations for name in each)
    return {name: _commonest([each.get(name) for each in annotations]) for name in questions}


def _commonest(given: Sequence[Any]) -> Any:
    answers = [answer for answer in given if answer is not None]
    if any(isinstance(answer, dict) for answer in answers):  # to mark no span is an answer too
        answers = [answer or {} for answer in given]
    if all(isinstance(answer, int | float) for answer in answers):
        return median_low(answers)
    keys = [json.dumps(sorted(a, key=str) if isinstance(a, list) else a, sort_keys=True) for a in answers]
    (first, votes), *rest = Counter(keys).most_common(2)
    # Two people seldom write the same sentence, and both can be right.
    written = any(isinstance(answer, str) and len(answer.split()) > MOST_LABEL_WORDS for answer in answers)
    if rest and rest[0][1] == votes and not written:
        return LeftOut("their annotators disagree, with no majority.")
    return answers[keys.index(first)]
