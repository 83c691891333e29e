"""The rewards `final-number` and `math`, for worked answers such as those of GSM8K and MATH."""

import re
from decimal import Decimal

from pydantic import NonNegativeFloat, PositiveFloat

from tunewright import Context, Options, Score, Ungraded
from tunewright.base.final_answer import final_answer, marked_answer
from tunewright.base.numbers import DecimalMark, find_decimal_mark, read_number
from tunewright.base.text import fold_answer
from tunewright.play.replies import ComparingReward
from tunewright_plugins.rewards.formulas import FormulaChecker

TOLERANCE = 1e-6
LONGEST_BARE_ANSWER = 6  # words
WORD = re.compile(r"[^\W\d]{4,}(?: [^\W\d]+)*")  # math-verify would take it for a product of variables
SUM = re.compile(r"\d\s*(?:[-+*×÷]|\\times|\\cdot|\\div)\s*(?!10\^)\d")


class NumberOptions(Options):
    tolerance: NonNegativeFloat | None = None
    """How far the two numbers may be apart. By default 1e-6, or 1% of the target if that is less."""
    decimal_mark: DecimalMark | None = None
    """With `,`, `1,500` is one and a half. By default, the mark that the targets use."""
    timeout: PositiveFloat = 5
    """The CPU seconds that comparing two formulas may take. A reply that needs more is wrong."""


class FinalNumber(ComparingReward):
    """1 if the reply's final answer has the value of the target's."""

    name = "final-number"
    waits = True

    def __init__(self, options: NumberOptions, context: Context) -> None:
        self.options = options
        self.formulas = context.shared(("formulas",), lambda: context.owned(FormulaChecker()))

    def grade_text(self, reply: str, target: str) -> Score:
        due = self._due(target)
        wrong = f"The right answer is {due}."
        if reply == target or fold_answer(reply) == fold_answer(due):
            return Score(1, {"accuracy": 1, "format": 1})
        mark = self.options.decimal_mark or find_decimal_mark([due])
        number = read_number(due, mark)
        if (given := final_answer(reply, whole=number is None)) is None:
            return Score(0, {"accuracy": 0, "format": 0}, wrong)
        if "=" not in due:
            given = given.rpartition("=")[2].strip()
        try:
            if number is None:
                right = self._is_formula(given, due, mark)
            else:
                right = self._is_number(given, number, mark, bool(marked_answer(reply)))
        except TimeoutError:
            return Score(
                0, {"accuracy": 0, "format": 0}, f"The answer could not be evaluated in time. {wrong}"
            )
        return Score(right, {"accuracy": right, "format": 1}, "" if right else wrong)

    def _due(self, target: str) -> str:
        if (due := final_answer(target)) is None:
            raise Ungraded("the target holds no number")
        return due

    def _is_number(self, given: str, due: Decimal, mark: DecimalMark, marked: bool) -> bool:
        given = final_answer(given, whole=True) or given  # a box may hold a sentence
        if (number := read_number(given, mark)) is not None:
            tolerance, usual = self.options.tolerance, min(Decimal(TOLERANCE), abs(due) / 100 or 1)
            return abs(number - due) <= (usual if tolerance is None else Decimal(tolerance))
        # A reply that only repeats the question's sum has not answered it.
        return (marked or not SUM.search(given)) and self._is_formula(
            given, f"{due:f}".replace(".", mark), mark
        )

    def _is_formula(self, given: str, due: str, mark: DecimalMark) -> bool:
        if (same := fold_answer(given) == fold_answer(due)) or WORD.fullmatch(due):
            return same
        options = self.options
        return self.formulas.equal(_latex(given, mark), _latex(due, mark), options.tolerance, options.timeout)


class Math(FinalNumber):
    """As `FinalNumber`, and a short target is the answer whole, be it a formula or a word."""

    name = "math"

    def _due(self, target: str) -> str:
        due = final_answer(target, whole=True)
        if due is None and not 0 < len(target.split()) <= LONGEST_BARE_ANSWER:
            raise Ungraded("the target holds no final answer")
        return due or target


def _latex(answer: str, mark: DecimalMark) -> str:
    """With its numbers as math-verify reads them."""

    def plain(found: re.Match[str]) -> str:
        number = read_number(found[0], mark)
        return found[0] if number is None else f"{number:f}"

    digits = r"\d+(?:[.,\u2009]\d+)*" if mark == "," else r"\d+(?:[.\u2009]\d+)*"
    answer = re.sub(rf"{digits}(?:e-?\d+)?", plain, answer)
    return re.sub(r"√(\d+|\w)", r"\\sqrt{\1}", answer).replace("π", r"\pi ").replace("%", r"\%")
