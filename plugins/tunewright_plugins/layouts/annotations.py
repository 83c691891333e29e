"""What the layouts of labelling tools share: spans as words, and one answer from several annotators."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from statistics import median_low
from typing import Any

from tunewright.base.labels import MOST_LABEL_WORDS
from tunewright.chat.quotes import WORD
from tunewright.data.columns import TARGETS
from tunewright.data.examples import LeftOut
from tunewright.data.rows import fold_name

REPEATED = "they annotate a task again, and count as votes on its answer."
TYPE_KEYS = {"type", "entity", "entity_group"}
Entities = dict[str, list[str]]


def marked_words(text: str, spans: Iterable[Any]) -> Entities:
    """The words of each type, in the order of the text."""
    if not isinstance(text, str):
        raise ValueError("it has no text")
    found: Entities = {}
    given = sorted(set(map(span_of, spans)))
    # JavaScript counts an emoji as two characters, and only some tools correct for that.
    places = [at for at, letter in enumerate(text + " ") for _ in range(1 + (letter > "\uffff"))]
    corrected = [(places[a], places[b], kind) for a, b, kind in given if 0 <= a < b < len(places)]
    differs = corrected != given and len(corrected) == len(given)
    if differs and _misfits(text, corrected) < _misfits(text, given):
        given = corrected
    for start, end, kind in given:
        if not (0 <= start < end <= len(text) and (words := text[start:end].strip())):
            raise ValueError(f"the span from {start} to {end} marks no words of its {len(text)} characters")
        found.setdefault(kind, []).append(words)
    return found


def _misfits(text: str, spans: Sequence[tuple[int, int, str]]) -> int:
    """How many ends of the spans are not those of a word."""
    words = [word.span() for word in WORD.finditer(text)]
    starts, ends = {start for start, _ in words}, {end for _, end in words}
    return sum((start not in starts) + (end not in ends) for start, end, _ in spans)


def span_of(span: Any) -> tuple[int, int, str]:
    """The start, end and type of a span, as any of the tools writes it."""
    match span:
        case (
            [start, end, str(kind)]
            | {"start": start, "end": end, "label": str(kind)}
            | {"start_offset": start, "end_offset": end, "label": str(kind)}
        ):
            return int(start), int(end), kind.strip()
        case {"start": start, "end": end, **rest} if len(rest) == 1 and rest.keys() <= TYPE_KEYS:
            return span_of([start, end, *rest.values()])
    raise ValueError(f"{span!r:.60} is no span with a start, an end and a label")


def other_targets(record: Mapping[str, Any]) -> dict[str, Any]:
    """The plain answers that stand beside a row's spans. Each is a question of its own."""
    named = ((fold_name(key), value) for key, value in record.items())
    return {name: value for name, value in named if name in TARGETS and isinstance(value, str | int | float)}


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
