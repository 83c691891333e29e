"""The shape `label`: one of a set of classes, each in one spelling."""

from collections import Counter
from collections.abc import Collection, Hashable, Mapping, Sequence
from functools import cached_property
from typing import Any

from tunewright import Choices
from tunewright.base.text import fold_answer, fold_items, fold_label, split_thought
from tunewright.chat.calls import Tools
from tunewright.dataset import Match, Shape, Targets
from tunewright_tasks.dataset.answers import are_label_sets, are_labels, count_labels, is_short, mostly


class Spellings:
    """Spellings that differ only in letter case, spacing or a final full stop are one label, the first."""

    def __init__(self, spellings: Collection[str] = ()) -> None:
        self._usual: dict[str, str] = {}
        for spelling in spellings:
            self._usual.setdefault(fold_label(spelling), spelling)
        self.names = list(self._usual.values())
        self._strays = {s: usual for s in spellings if (usual := self._usual[fold_label(s)]) != s}

    def __bool__(self) -> bool:
        return bool(self.names)

    def usual(self, target: Any) -> Any:
        """A label in its usual spelling, and any other target as it is."""
        return self._strays.get(target, target) if isinstance(target, str) else target

    def named_by(self, reply: str) -> str | None:
        """The label that a reply is, if it is one."""
        return self._by_key.get(self._key(reply))

    @cached_property
    def literal(self) -> list[str]:
        """The folded labels that only quotes or asterisks tell from another."""
        counts = Counter(map(fold_answer, self._usual))
        return [folded for folded in self._usual if counts[fold_answer(folded)] > 1]

    @cached_property
    def unordered(self) -> bool:
        """Whether a label is itself a list, such as `bug, billing`."""
        return are_label_sets(self.names)

    @cached_property
    def _by_key(self) -> dict[Hashable, str]:
        return {self._key(name): name for name in reversed(self.names)}

    def _key(self, text: str) -> Hashable:
        return frozenset(fold_items(text)) if self.unordered else fold_answer(text, self.literal)


def repeated_answers(targets: Targets) -> Sequence[str]:
    """The classes of targets that are short and repeat. Of any others, none."""
    if targets.labels is not None:
        return targets.labels
    counts = count_labels(targets.values) if mostly(list(map(is_short, targets.values))) else {}
    return list(counts) if counts and are_labels(counts) else []


class Label(Shape):
    name, precedence, reward = "label", 30, "exact"
    rivals, predicts = ("tfidf", "embeddings"), "label"
    stratified = True
    spellings = Spellings()

    @classmethod
    def recognize(cls, targets: Targets) -> Match | None:
        labels = repeated_answers(targets)
        return Match(f"each answer is one of {len(labels):,} that repeat") if labels else None

    def fit(self, targets: Targets) -> None:
        written = Counter(self.target_text(target) for target in targets.values)
        self.spellings = Spellings(repeated_answers(targets) or [text for text, _ in written.most_common()])
        self.labels = self.spellings.names

    def respell(self, target: Any, tools: Tools = ()) -> Any:
        return self.spellings.usual(target)

    def constraint(self, training: Targets) -> Choices | None:
        labels = [] if self.spellings.unordered else sorted(set(map(str, training.values)))
        return Choices(labels) if len(labels) > 1 else None

    def value(self, reply: str, prompt: str = "") -> str | None:
        return self.spellings.named_by(split_thought(reply)[1]) if self.labels else reply

    def labels_of(self, target: Any) -> Sequence[str]:
        return [str(target)]

    def reward_options(self, name: str) -> Mapping[str, Any]:
        options = {"unordered": self.spellings.unordered, "literal": self.spellings.literal}
        return options if name == "exact" else {}
