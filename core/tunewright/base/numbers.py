"""Numbers as people write them: with groups of thousands, a decimal point or comma, a currency or a unit."""

import re
from collections import Counter
from collections.abc import Iterable
from decimal import Decimal
from typing import Literal

DecimalMark = Literal[".", ","]
"""The character between a number's whole part and its fraction."""

CURRENCY = "[$€£¥₹]"
GROUP_SPACE = "[ '’\u00a0\u2009\u202f]"
# A minus sign that follows a digit, a letter or a bracket subtracts or joins, and is no part of the number.
NUMBER = re.compile(
    rf"(?P<minus>(?<![0-9A-Za-z_)])[-−]{CURRENCY}?)?"
    r"(?:(?P<whole>\d+) (?=\d+/\d))?"
    rf"(?P<digits>(?:\d{{1,3}}(?:{GROUP_SPACE}\d{{3}}(?!\d))+|\d+)(?:[.,]\d+)*|(?<![\w.])\.\d+)"
    r"(?P<exponent>[eE][-+]?\d{1,3}(?!\d))?"
    r"(?:/(?P<divisor>0*[1-9]\d*))?"
)
AMOUNT = re.compile(rf"\+?(?:{CURRENCY} ?)?{NUMBER.pattern}(?:\s?(?:{CURRENCY}|%|°))?")
GROUPED = re.compile(r"(?!0)\d{1,3}(?:([.,])\d{3})(?:\1\d{3})*|\d{1,2}(?:,\d\d)+,\d{3}")  # or as in India


def read_number(text: str, mark: DecimalMark = ".") -> Decimal | None:
    """The value of a text that is one number, or None. `mark` decides only cases such as `1,500`."""
    found = AMOUNT.fullmatch(text.strip())
    if found is None:
        return None
    whole, fraction = _split(digits := re.sub(GROUP_SPACE, "", found["digits"]), mark)
    if whole and not whole.isdecimal() and not GROUPED.fullmatch(whole):
        return None  # a list, a date or a version
    if fraction and digits[len(whole)] in whole:
        return None
    value = Decimal(
        f"{re.sub('[.,]', '', whole) or 0}{'.' * bool(fraction)}{fraction}{found['exponent'] or ''}"
    )
    if found["divisor"]:
        value = Decimal(found["whole"] or 0) + value / Decimal(found["divisor"])
    return value.copy_negate() if found["minus"] else value


def find_decimal_mark(numbers: Iterable[str]) -> DecimalMark:
    """The decimal mark that most of the numbers show: `3,5` and `1.000.000` a comma, `1,500` neither."""
    votes: Counter[str] = Counter()
    for text in numbers:
        if ("," in text or "." in text) and (found := AMOUNT.fullmatch(text.strip())):
            digits = re.sub(GROUP_SPACE, "", found["digits"])
            whole, fraction = _split(digits, ".")
            if (whole, fraction) == _split(digits, ",") and read_number(text) is not None:
                votes[digits[len(whole)] if fraction else "," if "." in whole else "."] += 1
    return "," if votes[","] > votes["."] else "."


def _split(digits: str, mark: DecimalMark) -> tuple[str, str]:
    """What stands before and after the decimal mark."""
    last = max(digits.rfind("."), digits.rfind(","))
    if last < 0 or (GROUPED.fullmatch(digits) and (digits[last] != mark or digits.count(mark) > 1)):
        return digits, ""
    return digits[:last], digits[last + 1 :]
