"""Multiple choice: finding the options, and listing them under the question as the answers name them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from string import ascii_uppercase
from typing import Any

from tunewright.data.cells import cell, cell_text, is_blank, nested
from tunewright.data.rows import BadRow

LISTS = ("choices", "options", "endings", "answer_choices")
ONE_OPTION = re.compile(r"(|op|(?:option|choice|answer|ending)_?)([a-j]|(?<=.)\d)")
LETTERS = tuple(ascii_uppercase)


@dataclass(frozen=True)
class Choices:
    """The options of a question."""

    columns: Sequence[str]  # one that lists them, or one for each
    marks: Sequence[str] = LETTERS  # what stands before each, unless the row has marks of its own

    def options(self, row: Mapping[str, Any]) -> dict[str, str]:
        """Each option under its mark."""
        name = self.columns[0]
        given = (
            [cell(row, column) for column in self.columns]
            if self.columns[1:]
            else nested(cell(row, name), name)
        )
        marks = self.marks
        match given:
            case {"label": list(marks), "text": list(texts)}:
                pass
            case dict():
                marks, texts = list(given), list(given.values())
            case [{"label": _, "text": _}, *_] if all(isinstance(option, dict) for option in given):
                marks, texts = (
                    [option.get("label") for option in given],
                    [option.get("text") for option in given],
                )
            case list(texts):
                pass
            case _:
                texts = []
        options = {
            str(m): cell_text(text) for m, text in zip(marks, texts, strict=False) if not is_blank(text)
        }
        if len(options) < 2 or len(texts) > len(marks):
            raise BadRow(
                name, f"it does not hold 2 to {len(self.marks)} options", 'List them, as in ["a", "b"].'
            )
        return options

    def listed(self, row: Mapping[str, Any]) -> str:
        return "\n".join(f"{mark}. {text}" for mark, text in self.options(row).items())


def option_columns(names: Sequence[str]) -> list[str]:
    """The column that lists the options, or a series such as A, B, C or option_1, option_2."""
    series: dict[str, dict[str, str]] = {}
    for name in names:
        if name in LISTS:
            return [name]
        if match := ONE_OPTION.fullmatch(name):
            series.setdefault(match[1], {})[match[2]] = name
    for members in series.values():
        if len(order := "".join(sorted(members))) > 1 and order[:2] in ("ab", "01", "12"):
            return [members[mark] for mark in order]
    return []


def fit_choices(columns: Sequence[str], rows: Sequence[Mapping[str, Any]], target: str) -> Choices | None:
    """The options, marked as the answers name them. None if they do not, or may count from 0 or from 1."""

    def fitting(choices: Choices, by_text: bool = False) -> int:
        count = 0
        for row in rows:
            try:
                options, answer = choices.options(row), cell_text(cell(row, target))
            except BadRow:
                continue
            count += (
                answer in options.values()
                if by_text
                else answer.strip("(). ").upper() in map(str.upper, options)
            )
        return count

    lettered = Choices(columns)
    if max(fitting(lettered), fitting(lettered, by_text=True)) >= 0.9 * len(rows):
        return lettered
    numbered = [Choices(columns, [str(first + n) for n in range(len(LETTERS))]) for first in (0, 1)]
    counts = [fitting(choices) for choices in numbered]
    return (
        numbered[counts[1] > counts[0]] if counts[0] != counts[1] and max(counts) >= 0.9 * len(rows) else None
    )
