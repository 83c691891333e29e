"""The process behind `FormulaChecker`. It reads two formulas a line, and writes whether they are equal."""

import json
import re
import resource
import signal
import sys
from contextlib import suppress
from dataclasses import replace
from typing import Any

from math_verify import LatexExtractionConfig, parse, verify
from sympy import Float

MOST_MEMORY = 2 * 2**30
# math-verify's own removal of units takes the variable of `4c` or `2t` for one.
LATEX = LatexExtractionConfig(
    normalization_config=replace(LatexExtractionConfig().normalization_config, units=False)
)
SET_AS_TEXT = r"\\(?:text\w*|mathrm|mbox)\{(?![ie]\})[^\d{}]*\}"
UNIT_WORD = r" (?:[ckm]m|kg|ft|in|(?:square |cubic )?(?:units|inches|feet|meters|degrees))"
UNIT = re.compile(rf"(?<=[\w}})])(?:(?:\s|\\[,; ]|~)*(?:{SET_AS_TEXT}|{UNIT_WORD})(?:\^\{{?\d\}}?)?){{1,3}}$")
BASE = re.compile(r"\d\)?_\{?(\d+)")


def read(formula: str) -> list[Any]:
    # The LaTeX grammar only: math-verify's reader of plain expressions passes their text to `eval`.
    return list(parse(f"\\boxed{{{UNIT.sub('', formula)}}}", [LATEX], parsing_timeout=None))


def equal(given: str, due: str, tolerance: float | None) -> bool:
    bases = [set(BASE.findall(formula)) for formula in (given, due)]
    if all(bases) and bases[0] != bases[1]:  # math-verify drops the base of 52_8
        return False
    ours, theirs = read(given), read(due)
    pair = [found[0] for found in (ours, theirs) if found and getattr(found[0], "is_number", False)]
    # math-verify rounds to six places, which would make all small numbers equal.
    if len(pair) == 2 and (tolerance is not None or any(number.has(Float) for number in pair)):
        with suppress(TypeError, ArithmeticError, MemoryError):
            size = abs(complex(pair[1].doit()))
            allowed = min(1e-6, size / 100 or 1) if tolerance is None else tolerance
            return abs(complex(pair[0].doit()) - complex(pair[1].doit())) <= max(allowed, size * 1e-14)
    return bool(verify(theirs, ours, allow_set_relation_comp=True, timeout_seconds=None))


def main() -> None:
    with suppress(ValueError, OSError):  # macOS has no such limit
        resource.setrlimit(resource.RLIMIT_AS, (MOST_MEMORY, MOST_MEMORY))
    equal("x + 1", r"\sqrt{2}", None)  # what is loaded on first use is not charged to a reply
    for line in sys.stdin:
        given, due, tolerance, seconds = json.loads(line)
        # This signal counts CPU time, and ends the process even inside one long multiplication.
        signal.setitimer(signal.ITIMER_PROF, seconds)
        answer = equal(given, due, tolerance)
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
