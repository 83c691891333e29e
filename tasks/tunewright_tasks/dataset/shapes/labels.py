"""The shape `labels`: several of a set of classes, as a JSON list or with a mark between them."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from tunewright import Regex
from tunewright.base.numbers import find_decimal_mark
from tunewright.base.text import LIST_SEPARATORS, fold_answer, fold_items, fold_label, split_thought
from tunewright.chat.calls import Tools
from tunewright.chat.quotes import escape_pattern
from tunewright.data.targets import LABEL_LISTS
from tunewright.dataset import Match, Targets
from tunewright.play.json_values import read_json, unfenced
from tunewright.play.shape import Item, ItemShape
from tunewright_tasks.dataset.answers import are_label_sets, is_short, mostly

SEPARATOR = re.compile(f"[{LIST_SEPARATORS}] ?")
THREE_IDS = re.compile(r"\d+(,\d+)+,\d\d?")
TWO_IDS = re.compile(r"(0|[1-9]\d*),(?!\1$)(0|[1-9]\d*)")
NUMPY_IDS = re.compile(r"\[[\d\s]+\]")
LIST_MARKS = "[]'\" "  # of a list as Python prints it


def _json_list(text: Any) -> list[str] | None:
    try:
        items = read_json(text) if isinstance(text, str) else None
    except ValueError:
        return None
    plain = isinstance(items, list) and all(type(item) in (str, int) for item in items)
    return [str(item).strip() for item in items or ()] if plain else None


def _separator(texts: Sequence[Any]) -> str | None:
    """The mark between the labels, or None for lists. A label may hold a comma where another mark is used."""
    if mostly([isinstance(text, str) and text.startswith("[") for text in texts]):
        return None
    marks = Counter(mark for text in texts for mark in SEPARATOR.findall(str(text)))
    return max(
        marks,
        key=lambda mark: (mark[0] != "," and marks[mark] > marks.total() / 10, marks[mark]),
        default=", ",
    )


def _split(text: Any, separator: str | None) -> list[str] | None:
    if (items := _json_list(text)) is not None or not isinstance(text, str):
        return items
    text = unfenced(text).strip()
    if "{" in text or not text:
        return None
    if NUMPY_IDS.fullmatch(text):
        return re.findall(r"\d+", text)
    parts = re.split(f"[{re.escape((separator or ',')[0])}\n]", text)
    return [item for part in parts if (item := part.strip(LIST_MARKS if text[0] == "[" else None))]


def _may_list_ids(targets: Targets) -> bool:
    """Whether 6,22 may be two class ids. No number reads 1,4,7, and no list reads 3,3 or 3,05."""
    texts = set(map(str, targets.values))
    if any(map(THREE_IDS.fullmatch, texts)):
        return True
    pairs = [text for text in texts if "," in text]
    # Ids also come alone. So does the 5 of half marks, but nothing else follows their comma.
    last = {pair.partition(",")[2] for pair in pairs}
    alone = len(last) > 1 and 2 * len(last & texts) >= len(last)
    return mostly([TWO_IDS.fullmatch(pair) for pair in pairs]) and (alone or targets.column in LABEL_LISTS)


class Labels(ItemShape):
    name, precedence, metric = "labels", 50, "micro_f1"
    rivals = ("tfidf", "embeddings", "commonest")
    item_name, predicts, outputs_value = "label", "labels", True

    @classmethod
    def recognize(cls, targets: Targets) -> Match | None:
        separator = _separator(targets.values)
        lists = [_split(target, separator) for target in targets.values]
        if not mostly([items is not None and all(map(is_short, items)) for items in lists]):
            return None
        if separator and find_decimal_mark(map(str, targets.values)) == ",":
            return Match("they list class ids", False) if _may_list_ids(targets) else None
        sets = [tuple(map(fold_label, items)) for items in lists if items is not None]
        counts = Counter(label for items in sets for label in items)
        repeat = len(counts) <= counts.total() * 2 / 3 and mostly([len(set(s)) == len(s) for s in sets])
        reason = f"each answer lists some of {len(counts):,} labels"
        if are_label_sets(targets.values) and counts:
            return Match(reason)
        if not repeat or len({frozenset(items) for items in sets}) < 2:  # one set in many orders is a ranking
            return None
        if separator is None:
            # With no label alone, lists of one length in several orders may be rankings too.
            ranked = len(set(map(len, sets))) == 1 and len(set(sets)) > len(set(map(frozenset, sets)))
            return Match(reason, not ranked)
        # In a path such as "hardware, printer" or a place such as "Lyon, France", each part keeps its place.
        places = defaultdict(set)
        for items in sets:
            for place, label in enumerate(items):
                places[label].add(place)
        moving = sum(len(each) > 1 for each in places.values()) > len(places) / 2
        return (
            Match(reason, False) if moving and sum(len(items) > 1 for items in sets) > len(sets) / 2 else None
        )

    def fit(self, targets: Targets) -> None:
        self.learned["separator"] = separator = _separator(targets.values)
        counts = Counter(label for target in targets.values for label in _split(target, separator) or ())
        usual = {fold_label(label): label for label, _ in reversed(counts.most_common())}
        self.learned["labels"] = sorted(usual.values())
        listed = (read_json(target) for target in targets.values if _json_list(target))
        self.learned["numbers"] = {type(item) for items in listed for item in items} == {int}

    @property
    def labels(self) -> Sequence[str]:  # type: ignore[override]
        return list(self.learned.get("labels", ()))

    @cached_property
    def _usual(self) -> Mapping[str, str]:
        return {fold_label(label): label for label in self.labels}

    def respell(self, target: Any, tools: Tools = ()) -> Any:
        """One order of the labels, so that a reply's probability is that of its set."""
        labels = _split(target, self.learned["separator"])
        return target if labels is None else self.write(self._named(labels))

    def constraint(self, training: Targets) -> Regex | None:
        sets = [self.value(target) or [] for target in training.values]
        if not (labels := sorted({label for each in sets for label in each})):
            return None
        separator, most = self.learned["separator"], max(map(len, sets))
        spelled = labels if separator else [self.write([label])[1:-1] for label in labels]
        one = f"({'|'.join(map(escape_pattern, spelled))})"
        # Some row may need one more label than any training row has.
        several = f"{one}({escape_pattern(separator or ', ')}{one}){{0,{most}}}"
        return Regex(
            rf"{several}|\[\]" if separator and [] in sets else several if separator else rf"\[({several})?\]"
        )

    def value(self, reply: str, prompt: str = "") -> list[Any] | None:
        labels = _split(split_thought(reply)[1], self.learned.get("separator"))
        return None if labels is None else self._named(labels)

    def write(self, value: Any) -> str:
        labels = sorted(set(map(str, value)))
        if labels and (separator := self.learned.get("separator")):
            return str(separator.join(labels))
        if self.learned.get("numbers"):
            return f"[{', '.join(labels)}]"
        return json.dumps(labels, ensure_ascii=False)

    def fits(self, reply: str) -> bool:
        labels = self.value(reply)
        return labels is not None and (not self.labels or set(labels) <= set(self.labels))

    def items(self, reply: str) -> Counter[Item]:
        return Counter((label, True) for label in self.labels_of(reply))

    def labels_of(self, target: Any) -> Sequence[str]:
        return self.value(self.target_text(target)) or []

    def commonest(self, targets: Sequence[str]) -> str:
        return self.write([label for label, _ in self.best_items(targets)])

    def _named(self, written: Sequence[str]) -> list[str]:
        """Each label in its usual spelling, and once. A reply may have put another mark between them."""
        labels = []
        for text in written:
            whole, parts = fold_answer(text, self._usual), fold_items(text)
            folded = parts if whole not in self._usual and set(parts) <= self._usual.keys() else [whole]
            labels += [self._usual.get(label, text) for label in folded]
        return list(dict.fromkeys(labels))
