"""The shape `score`: a number on a scale."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from statistics import median_low
from typing import Any

import numpy as np
from pydantic import NonNegativeFloat

from tunewright import Choices, InputError, Options, Regex, Score
from tunewright.base.final_answer import final_answer
from tunewright.base.numbers import DecimalMark, find_decimal_mark, read_number
from tunewright.base.text import split_thought
from tunewright.data.columns import REPLIES
from tunewright.dataset import Match, Shape, Tally, Targets
from tunewright.play.shape import Totals
from tunewright_tasks.dataset.answers import MOST_GRADES, is_answer_column, mostly

CLASS_COLUMN = re.compile(r"(.*[_.])?(labels?|class|category|intent|sentiment|topic|type|code|tag|id)")
SCALE_COLUMN = re.compile(r"(.*[_.])?(scores?|ratings?|stars?|grade|similarity|count|price|age)(_.*)?")
USUAL_SCALES = {(0, 5), (1, 5), (1, 7), (0, 10), (1, 10), (0, 100), (1, 100)}
PLAIN_NUMBER = re.compile(r"(-?)(\d+)(?:[.,](\d+))?", re.ASCII)
MOST_DECIMALS = 4
LARGEST = 1e100  # errors that are larger could not be added up


class ScaleOptions(Options):
    tolerance: NonNegativeFloat | None = None
    """How far from its target an answer may be, and still be right. `calibrate` needs it."""


def _number(text: Any, mark: DecimalMark) -> float | None:
    number = read_number(text, mark) if isinstance(text, str) else None
    return float(number) if number is not None and abs(number) < LARGEST else None


def _are_class_ids(numbers: Collection[float], column: str) -> bool:
    if not all(number.is_integer() for number in numbers):
        return False
    if len(numbers) <= 2 or CLASS_COLUMN.fullmatch(column):
        return True
    return _may_be_class_ids(numbers, column) and (min(numbers), max(numbers)) not in USUAL_SCALES


def _may_be_class_ids(numbers: Collection[float], column: str) -> bool:
    low, high = min(numbers), max(numbers)
    counted = low in (-1, 0, 1) and high - low < 1.25 * len(numbers)
    return counted and all(number.is_integer() for number in numbers) and not SCALE_COLUMN.fullmatch(column)


def _may_be_codes(numbers: Collection[float], targets: Targets) -> bool:
    """Whether a few whole numbers of one length repeat at uneven distances, as 101, 205 and 404 do."""
    few = len(numbers) <= min(MOST_GRADES, len(targets.values) / 3) and all(n.is_integer() for n in numbers)
    few &= min(numbers) >= 100 and len({len(str(int(number))) for number in numbers}) == 1
    return few and np.ptp(np.diff(sorted(numbers))) > 1 and not SCALE_COLUMN.fullmatch(targets.column)


class Scale(Shape):
    name, precedence, metric = "score", 45, "mae"
    lower_is_better = ("mae",)
    rivals = ("tfidf", "embeddings", "commonest")
    predicts, outputs_value = "score", True

    @classmethod
    def recognize(cls, targets: Targets) -> Match | None:
        mark = find_decimal_mark(map(str, targets.values))
        read = [_number(target, mark) for target in targets.values]
        if is_answer_column(targets.column) or not mostly([number is not None for number in read]):
            return None
        numbers = {number for number in read if number is not None}
        if _are_class_ids(numbers, targets.column):
            return None
        reason = f"they are numbers from {min(numbers):g} to {max(numbers):g}"
        # Six classes count as a scale from 0 to 5 does. A reply that is written for a prompt is a score.
        doubtful = _may_be_class_ids(numbers, targets.column) or _may_be_codes(numbers, targets)
        if doubtful and targets.column not in ("", *REPLIES):
            return Match(reason, False)
        return Match(f"{reason}, and no class ids")

    def fit(self, targets: Targets) -> None:
        self.learned["mark"] = mark = find_decimal_mark(map(str, targets.values))
        numbers = {number for target in targets.values if (number := _number(target, mark)) is not None}
        if not numbers:
            raise InputError(
                "The shape 'score' needs numbers as answers. Leave -o shape out, or see -o target."
            )
        exact = (n for n in range(MOST_DECIMALS) if all(round(number, n) == number for number in numbers))
        self.learned |= {"low": min(numbers), "high": max(numbers), "decimals": next(exact, MOST_DECIMALS)}

    def constraint(self, training: Targets) -> Choices | Regex | None:
        written = sorted(set(training.values))
        if len(written) <= min(MOST_GRADES, len(training.values) / 3):
            return Choices(written) if len(written) > 1 else None
        parts = [found for text in written if (found := PLAIN_NUMBER.fullmatch(text))]
        if len(parts) < len(written):
            return None
        sign, decimals = "-?" * any(part[1] for part in parts), max(len(part[3] or "") for part in parts)
        digits, highest = max(len(part[2]) for part in parts), max(int(part[2]) for part in parts)
        whole = f"[0-{highest}]" if digits == 1 else f"[0-9]{{1,{digits}}}"
        return Regex(sign + whole + f"([.,][0-9]{{1,{decimals}}})?" * bool(decimals))

    def value(self, reply: str, prompt: str = "") -> float | None:
        reply, mark = split_thought(reply)[1], self.learned.get("mark", ".")
        number = _number(reply, mark)
        return _number(final_answer(reply), mark) if number is None else number

    def write(self, value: Any) -> str:
        decimals = self.learned["decimals"]
        number = round(min(max(float(value), self.learned["low"]), self.learned["high"]), decimals) + 0.0
        return f"{number:.{decimals}f}".replace(".", self.learned["mark"])

    def fits(self, reply: str) -> bool:
        return _number(split_thought(reply)[1], self.learned.get("mark", ".")) is not None

    def grade_text(self, reply: str, target: str) -> Score:
        if not self.fits(target):
            return Score(error="its target is no number")
        due, said = self.point(reply, target)
        error, tolerance, span = (
            abs(said - due),
            self.options.tolerance,
            self.learned["high"] - self.learned["low"],
        )
        metrics = {"mae": error}
        if tolerance is not None:
            metrics["accuracy"] = self.agree(reply, target)
        value = max(1 - error / (span or 1), 0) if self.value(reply) is not None else 0
        return Score(value, metrics, f"The right answer is {target}." if value < 1 else "")

    def point(self, reply: str, target: str) -> tuple[float, float]:
        """A reply without a number counts as the scale's far end."""
        due, said = self.value(target) or 0.0, self.value(reply)
        farthest = max(self.learned["low"], self.learned["high"], key=lambda end: abs(end - due))
        return due, farthest if said is None else said

    def check_right_answers(self) -> None:
        if self.options.tolerance is None:
            raise InputError(
                "A score is seldom exactly right. Say how far off one may be, as in -o tolerance="
                f"{(self.learned['high'] - self.learned['low']) / 10:.1g}."
            )

    def agree(self, reply: str, other: str) -> bool:
        said, due, tolerance = self.value(reply), self.value(other), self.options.tolerance or 0
        if said is None or due is None:
            return False
        return abs(said - due) <= tolerance or math.isclose(abs(said - due), tolerance)

    def tallies(self) -> Mapping[str, Tally]:
        return {"spearman": Tally(lambda reply, target: {self.point(reply, target): 1}, _spearman)}

    def commonest(self, targets: Sequence[str]) -> str:
        """The median, which has the least absolute error."""
        return median_low((self.value(target) or 0.0, target) for target in targets)[1]


def _spearman(pairs: Totals) -> float:
    """It is 0 where one side never varies."""
    from scipy.stats import spearmanr

    due, said = np.repeat(np.array(list(pairs)), [round(count) for count in pairs.values()], axis=0).T
    return float(spearmanr(due, said).statistic) if np.ptp(due) and np.ptp(said) else 0.0
