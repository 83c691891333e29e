"""Rewards that compare a reply's words or JSON fields with the target's."""

import json
from collections import Counter
from collections.abc import Container

from tunewright import Context, Options, Score
from tunewright.base.text import fold_answer, fold_items, fold_label, split_words
from tunewright.play.json_values import filled, json_fields, read_json, unfenced
from tunewright.play.replies import ComparingReward


class ExactOptions(Options):
    strict: bool = False
    """Letter case, spacing, quotes and a final full stop count too."""
    unordered: bool = False
    """Compare lists of labels as sets. The task `dataset` sets it for a file with several labels a row."""
    literal: list[str] = []
    """Labels whose quotes or asterisks are part of them. The task `dataset` finds those of its file."""


class Exact(ComparingReward):
    """1 if the reply is the target."""

    name = "exact"

    def __init__(self, options: ExactOptions, context: Context) -> None:
        self.options = options
        self.literal = {fold_label(label) for label in options.literal}

    def grade_text(self, reply: str, target: str) -> Score:
        if self.options.strict:
            right = reply == target
        elif self.options.unordered:
            right = set(fold_items(unfenced(reply))) == set(fold_items(unfenced(target)))
        else:
            right = _comparable(reply, self.literal) == _comparable(target, self.literal)
        return Score(right, {"accuracy": right}, "" if right else f"The right answer is: {target}")


class F1(ComparingReward):
    """The overlap of the reply's words with the target's."""

    name = "f1"

    def __init__(self, options: Options, context: Context) -> None:
        pass

    def grade_text(self, reply: str, target: str) -> Score:
        if reply == target or _comparable(reply) == _comparable(target):
            return Score(1, {"f1": 1, "exact_match": 1})
        ours, theirs = Counter(split_words(reply)), Counter(split_words(target))
        value = 2 * (ours & theirs).total() / max(ours.total() + theirs.total(), 1)
        return Score(value, {"f1": value, "exact_match": 0}, f"A good answer: {target}")


class JsonOptions(Options):
    count_empty: bool = False
    """Also pay for a field that is rightly left empty."""


class JsonValue(F1):
    """Pays the F1 of the fields. `accuracy` is 1 only if the whole value is equal, and `f1` counts words."""

    name = "json-value"

    def __init__(self, options: JsonOptions, context: Context) -> None:
        self.options = options

    def grade_text(self, reply: str, target: str) -> Score:
        due, said = json_fields(target), json_fields(reply)
        if due is None:
            return Score(error="its target is not JSON")
        words = super().grade_text(reply, target).metrics
        metrics = {"accuracy": said == due, "valid_json": said is not None, **words}
        if said is None:
            return Score(0, metrics, "The reply is not JSON.")
        wrong = [name for name in {**due, **said} if due.get(name) != said.get(name)]
        if not self.options.count_empty:
            due, said = filled(due), filled(said)
        right = sum(said.get(name) == value for name, value in due.items())
        return Score(
            2 * right / max(len(due) + len(said), 1) if wrong else 1,
            metrics,
            f"Wrong fields: {', '.join(wrong)}." if wrong else "",
        )


def _comparable(text: str, literal: Container[str] = ()) -> str:
    """JSON is compared by value, whatever its spacing and the order of its keys."""
    try:
        value = read_json(text) if text.startswith(("{", "[", "```")) else None
    except ValueError:
        value = None
    return json.dumps(value, sort_keys=True) if isinstance(value, dict | list) else fold_answer(text, literal)
