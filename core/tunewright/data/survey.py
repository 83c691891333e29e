"""Duplicates, labels and overlap, counted in a few bytes a row."""

from array import array
from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np

from tunewright.base.episodes import Example
from tunewright.base.text import fold_value

IMBALANCED_SHARE = 0.9
RARE_ROWS = 3


class Survey:
    def __init__(self, examples: Iterable[Example] = ()) -> None:
        # 64-bit hashes: among ten million rows, the odds of one false match are 3 in a million.
        self._prompts = array("q")
        self._rows = array("q")
        self._verbatim = array("q")
        for example in examples:
            self.add(example)

    def add(self, example: Example) -> None:
        prompt = hash(example.prompt_key())
        self._prompts.append(prompt)
        self._rows.append(hash((prompt, fold_value(example.target))))
        self._verbatim.append(hash((prompt, repr(example.messages), repr(example.target))))

    def __len__(self) -> int:
        return len(self._rows)

    def duplicates(self) -> int:
        """Rows that repeat an earlier row's prompt and answer."""
        return len(self) - len(np.unique(self._verbatim))

    def near_duplicates(self) -> int:
        """Further rows that do so but for letter case, spacing or the system prompt."""
        return len(np.unique(self._verbatim)) - len(np.unique(self._rows))

    def conflicts(self) -> int:
        """Prompts that have more than one answer."""
        _, distinct = np.unique(self._rows, return_index=True)
        _, answers = np.unique(np.asarray(self._prompts)[distinct], return_counts=True)
        return int((answers > 1).sum())

    def shared_with(self, other: "Survey") -> "np.ndarray[Any, np.dtype[np.bool_]]":
        """For each row, whether its prompt is also in `other`."""
        return np.isin(self._prompts, other._prompts)

    def warnings(self, labels: Counter[str]) -> list[str]:
        found = []
        if duplicates := self.duplicates():
            found.append(f"{duplicates:,} of {len(self):,} rows are duplicates. A split keeps them together.")
        if near := self.near_duplicates():
            found.append(f"Rows that repeat another but for letter case, spacing or system prompt: {near:,}.")
        if not labels:
            return found
        if conflicts := self.conflicts():
            found.append(f"Prompts that have more than one label: {conflicts:,}. Keep the right one of each.")
        [(commonest, count)] = labels.most_common(1)
        if count >= IMBALANCED_SHARE * labels.total():
            share = count / labels.total()
            found.append(
                f"{share:.0%} of the rows are '{commonest}', so always saying that scores {share:.0%}."
            )
        rare = sorted(label for label, rows in labels.items() if rows < RARE_ROWS)
        if rare and count >= 10 * RARE_ROWS:
            names = ", ".join(map(repr, rare[:5])) + (", ..." if rare[5:] else "")
            found.append(f"Labels with fewer than {RARE_ROWS} rows: {names}. Check them for typos.")
        return found
