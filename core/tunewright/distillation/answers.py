"""The shape of a teacher's answers, and which of them fit it. A real teacher's are untidy."""

import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from statistics import median_low
from typing import Any

from tunewright.base.episodes import Message
from tunewright.base.text import as_text, count_words, fold_answer, fold_text, split_thought
from tunewright.chat.openai import BadMessage, calls_of, normalize
from tunewright.chat.quotes import quoted_text
from tunewright.chat.validation import is_valid
from tunewright.distillation.inputs import Answer, Input
from tunewright.host.context import Context
from tunewright.host.shapes import find_shape
from tunewright.play.json_values import read_json, unfenced
from tunewright.play.shape import Shape, Targets
from tunewright.records.adapter import ReplacedPrompt

LABELLED = ("label", "labels")
SHAPE_OPTIONS = ("tolerance", "database")


class Answers:
    """Reads answers by the shape that most of them have. Made anew as more arrive, so that labels grow."""

    def __init__(self, context: Context, answered: Sequence[tuple[Input, Answer]]) -> None:
        self.prompt = answered[0][0].prompt
        said = [(each, _said(answer, self.prompt)) for each, answer in answered]
        texts = Counter(target for _, target in said if isinstance(target, str) and not _is_json(target))
        self._usual = {fold_answer(text): text for text, _ in reversed(texts.most_common())}
        rows = [(each, self._respelled(target)) for each, target in said if target is not None]
        self.shape = _find_shape(context, rows)
        # The bound is on agreement with the teacher, so other words do not count as its words.
        self.shape_options = {"same_text": True} if self.shape.name == "calls" else {}
        self.shape.options = self.shape.options.model_copy(update=self.shape_options)
        fences = Counter(_fence(answer.message) for _, answer in answered)
        self.fence = fences.most_common(1)[0][0]  # the line that opens most answers, if they are fenced JSON
        counts = Counter(label for _, target in rows for label in self.shape.labels_of(target))
        self._labels = _true_labels(counts, self.prompt) if self.shape.predicts in LABELLED else None

    def target(self, answer: Answer) -> Any:
        """What a student learns of an answer: a text or a list of calls. None if the answer does not fit."""
        target = self._respelled(_said(answer, self.prompt))
        # The shape knows only the labels that it was found from.
        if target is None or not (
            self.shape.predicts == "label" or self.shape.fits(self.shape.target_text(target))
        ):
            return None
        known = self._labels is None or self._labels.issuperset(self.shape.labels_of(target))
        return target if known else None

    def _respelled(self, target: Any) -> Any:
        return self._usual.get(fold_answer(target), target) if isinstance(target, str) else target


def target_of(message: Message) -> Any:
    """A reply's calls, or its text without reasoning, and without a fence if it is JSON."""
    message = normalize(message)
    text = split_thought(message["content"])[1].strip()
    calls = [{"name": name, "arguments": arguments} for name, arguments in calls_of(message)]
    return calls or (unfenced(text).strip() if _is_json(text) else text)


def _fence(message: Message) -> str | None:
    text = split_thought(as_text(message.get("content") or ""))[1].strip()
    return text.partition("\n")[0].strip() if unfenced(text) != text and _is_json(text) else None


def reply_for(target: Any) -> Message:
    """The reverse of `target_of`."""
    if isinstance(target, str):
        return {"role": "assistant", "content": target}
    functions = [call | {"arguments": as_text(call["arguments"])} for call in target]
    calls = [{"id": f"call{at:02}", "type": "function", "function": f} for at, f in enumerate(functions)]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _said(answer: Answer, prompt: ReplacedPrompt) -> Any:
    """An answer's target, if it is whole and keeps to the prompt's schema or tools."""
    try:
        target = target_of(answer.message) if answer.whole else None
    except BadMessage:
        return None
    if isinstance(target, list):
        tools = {t["function"]["name"]: t["function"].get("parameters") or {} for t in prompt.tools or ()}
        valid = all(c["name"] in tools and _is_valid(c["arguments"], tools[c["name"]]) for c in target)
        return target if valid or not tools else None
    if target and (form := prompt.response_format):
        with suppress(ValueError):
            schema = form.get("json_schema", {}).get("schema", {})
            return target if _is_valid(read_json(target), schema) else None
        return None
    return target or None


def _is_valid(value: Any, schema: Mapping[str, Any]) -> bool:
    return _is_valid_text(json.dumps(value), json.dumps(schema))


@lru_cache(2**15)  # each round reads all answers again
def _is_valid_text(value: str, schema: str) -> bool:
    return is_valid(json.loads(value), json.loads(schema))


def _is_json(target: Any) -> bool:
    with suppress(ValueError):
        return isinstance(target, str) and isinstance(read_json(target), dict | list)
    return False


def _find_shape(context: Context, rows: Sequence[tuple[Input, Any]]) -> Shape:
    """Where stray answers hide the shape, it is that of the JSON or the repeated answers, if most are."""
    options = context.settings.options
    names = options.get("shape") or (["score"] if "tolerance" in options else [])
    names = names.split(",") if isinstance(names, str) else names

    def shape_of(some: Sequence[tuple[Input, Any]], names: Sequence[str]) -> Shape:
        targets = Targets([t for _, t in some], [quoted_text(each.example.messages) for each, _ in some])
        return find_shape(context, targets, names, {k: options[k] for k in SHAPE_OPTIONS if k in options})

    if names or not rows or any(isinstance(target, list) for _, target in rows):
        return shape_of(rows, names if rows else ["text"])
    if len(structured := [row for row in rows if _is_json(row[1])]) > len(rows) / 2:
        [(mark, _)] = Counter(target[0] for _, target in structured).most_common(1)  # of objects or of lists
        shape = shape_of(structured := [row for row in structured if row[1][0] == mark], ())
        # The user's program reads the teacher's list, and `entities` would teach an object.
        return shape_of(structured, ["code"]) if (shape.name, mark) == ("entities", "[") else shape
    shape, counts = shape_of(rows, ()), Counter(target for _, target in rows)
    repeated = [row for row in rows if counts[row[1]] > 1]
    if shape.name != "text" or len(repeated) <= len(rows) / 2:
        return shape
    if (shape := shape_of(repeated, ())).predicts != "labels":
        return shape
    # A label may recur in sets that do not.
    most_words = 2 * max(count_words(target) for _, target in repeated)
    return shape_of([row for row in rows if count_words(row[1]) <= most_words], [shape.name])


def _true_labels(counts: Counter[str], prompt: ReplacedPrompt) -> set[str]:
    """The labels that the prompt names, and those that recur and are no wordier than the others."""
    told = fold_text(f"{prompt.system_prompt or ''} {as_text(prompt.response_format)}")
    named = {label for label in counts if re.search(rf"(?<!\w){re.escape(fold_answer(label))}(?!\w)", told)}
    recurring = {label: count_words(label) for label, count in counts.items() if count > 1}
    if sum(counts[label] for label in named) > counts.total() / 2:
        most_words = max(map(count_words, named))
    else:
        most_words = 2 * median_low(recurring.values() or [0]) + 1
    return named | {label for label, words in recurring.items() if words <= most_words}
