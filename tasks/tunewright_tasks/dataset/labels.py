"""A file's labels: each in one spelling, and which of them a reply names."""

from collections import Counter
from collections.abc import Collection, Hashable
from dataclasses import replace
from functools import cached_property

from tunewright import Example
from tunewright.base.text import fold_answer, fold_items, fold_label
from tunewright_tasks.dataset.answers import are_label_sets


class Labels:
    """Spellings that differ only in letter case, spacing or a final full stop are one label, the first."""

    def __init__(self, spellings: Collection[str] = ()) -> None:
        self._usual: dict[str, str] = {}
        for spelling in spellings:
            self._usual.setdefault(fold_label(spelling), spelling)
        self.names = list(self._usual.values())
        self._strays = {s: usual for s in spellings if (usual := self._usual[fold_label(s)]) != s}

    def __bool__(self) -> bool:
        return bool(self.names)

    def respelled(self, example: Example) -> Example:
        """The example, with its label in the usual spelling."""
        usual = self._strays.get(example.target) if isinstance(example.target, str) else None
        return example if usual is None else replace(example, target=usual)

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
