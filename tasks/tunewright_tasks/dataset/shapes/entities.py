"""The shape `entities`: words of the input, each with a type. They are learned as words, not offsets."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from tunewright import JsonSchema
from tunewright.base.text import fold_text, split_thought
from tunewright.chat.calls import Tools
from tunewright.chat.quotes import QUOTE, WORD
from tunewright.dataset import Match, Targets
from tunewright.play.json_values import read_json
from tunewright.play.shape import Item, ItemShape
from tunewright_tasks.dataset.answers import mostly
from tunewright_tasks.dataset.schemas import Inference, Quote, Schema, target_schema

WORDS_KEYS, TYPE_KEYS = (
    ("text", "word", "span", "value", "entity"),
    ("type", "label", "entity_group", "entity"),
)
OTHER_KEYS = ("start", "end", "score", "column")


def read_entities(text: Any) -> list[Item] | None:
    """Each entity's type and words, from `{TYPE: [WORDS]}` or from a list of objects, as `predict` gives."""
    try:
        value = read_json(split_thought(text)[1]) if isinstance(text, str) else None
    except ValueError:
        return None
    if isinstance(value, dict) and all(isinstance(each, list) for each in value.values()):
        found = [(kind, words) for kind, each in value.items() for words in each]
    elif isinstance(value, list) and all(isinstance(each, dict) for each in value):
        found = list(map(_entity, value))
    else:
        return None
    return found if all(isinstance(kind, str) and isinstance(words, str) for kind, words in found) else None


def _entity(fields: dict[str, Any]) -> tuple[Any, Any]:
    words = next((key for key in WORDS_KEYS if key in fields), None)
    kind = next((key for key in TYPE_KEYS if key in fields and key != words), None)
    if not (words and kind) or fields.keys() - {words, kind, *OTHER_KEYS}:
        return None, None
    return fields[kind], fields[words]


def locate(entities: Sequence[Item], text: str) -> list[dict[str, Any]]:
    """The entities in the order of the text, with their offsets. Those are None for words that it lacks.

    Longer entities go first, and each takes the first free place where it stands as whole words.
    """
    edges = {edge for word in WORD.finditer(text) for edge in word.span()}
    spans: list[dict[str, Any]] = []
    taken: set[int] = set()
    for kind, words in sorted(entities, key=lambda entity: -len(entity[1])):
        if words not in text and (apart := unicodedata.normalize("NFD", words)) in text:
            words = apart
        starts = [found.start() for found in re.finditer(f"(?={re.escape(words)})", text)] if words else []

        def fault(start: int, size: int = len(words)) -> tuple[bool, bool]:
            return not {start, start + size} <= edges, not taken.isdisjoint(range(start, start + size))

        start = min(starts, key=fault, default=None)
        end = None if start is None else start + len(words)
        taken.update(range(start or 0, end or 0))
        spans.append({"type": kind, "text": words, "start": start, "end": end})
    return sorted(spans, key=lambda span: len(text) if span["start"] is None else span["start"])


class Quotes(Inference):
    """Entities are never closed to the words that were seen, however few or often repeated those are."""

    def string(self, values: Sequence[str]) -> Schema:
        return dict(QUOTE) if all(isinstance(value, Quote) for value in values) else {"type": "string"}


class Entities(ItemShape):
    name, precedence, metric = "entities", 70, "entity_f1"
    rivals = ("seen-spans",)
    item_name, outputs_value = "type", True

    @classmethod
    def recognize(cls, targets: Targets) -> Match | None:
        read = list(map(read_entities, targets.values))
        found = [
            (*entity, text) for each, text in zip(read, targets.inputs, strict=False) for entity in each or ()
        ]
        quoted = sum(words.casefold() in text.casefold() for _, words, text in found)
        if not (mostly([each is not None for each in read]) and found and quoted >= 0.9 * len(found)):
            return None
        return Match(f"they list words of the input under {len({kind for kind, _, _ in found}):,} types")

    def fit(self, targets: Targets) -> None:
        """Types that differ only in letter case or spacing are one, in its commonest spelling."""
        counts = Counter(kind for target in targets.values for kind, _ in read_entities(target) or ())
        self.learned["types"] = {fold_text(kind): kind for kind, _ in reversed(counts.most_common())}

    def respell(self, target: Any, tools: Tools = ()) -> Any:
        if (entities := read_entities(target)) is None:
            return target
        usual = self._usual(entities)
        return self._written(usual) if usual != entities or target.lstrip()[0] == "[" else target

    def constraint(self, training: Targets) -> JsonSchema | None:
        return target_schema(training.values, training.inputs, Quotes())

    def value(self, reply: str, prompt: str = "") -> list[dict[str, Any]] | None:
        entities = read_entities(reply)
        return None if entities is None else locate(self._usual(entities), prompt)

    def row_value(self, reply: str, cells: Mapping[str, str]) -> list[dict[str, Any]] | None:
        """Each entity names its `column`, and its offsets are in that cell."""
        spans, end = self.value(reply, "\0".join(cells.values())), -1
        found = {at: span | {"column": None} for at, span in enumerate(spans or ())}
        for column, text in cells.items():
            start, end = end + 1, end + 1 + len(text)
            for at, span in enumerate(spans or ()):
                if span["start"] is not None and start <= span["start"] < end:
                    found[at] |= {
                        "column": column,
                        "start": span["start"] - start,
                        "end": span["end"] - start,
                    }
        return spans and list(found.values())

    def write(self, value: Any) -> str:
        return self._written([(span["type"], span["text"]) for span in value])

    def items(self, reply: str) -> Counter[Item]:
        entities = self._usual(read_entities(reply) or ())
        return Counter(
            (kind, " ".join(unicodedata.normalize("NFC", words).split())) for kind, words in entities
        )

    def marks(self, reply: str, target: str, prompt: str) -> Sequence[tuple[int, int, str]]:
        said, due = (self.value(text, prompt) or [] for text in (reply, target))
        return [
            (span["start"], span["end"], f"{word} {span['type']}")
            for word, ours, theirs in (("missed", due, said), ("not", said, due))
            for span in ours
            if span not in theirs and span["start"] is not None
        ]

    def commonest(self, targets: Sequence[str]) -> str:
        return self._written(self.best_items(targets))

    def _usual(self, entities: Sequence[Item]) -> list[Item]:
        types = self.learned.get("types", {})
        return [(types.get(fold_text(kind), kind), words) for kind, words in entities]

    def _written(self, entities: Sequence[Item]) -> str:
        by_type: dict[str, list[str]] = {}
        for kind, words in entities:
            by_type.setdefault(kind, []).append(words)
        return json.dumps(by_type, ensure_ascii=False)
