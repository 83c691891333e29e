"""Finding the final answer, a number or a formula, in a worked solution."""

import re
import unicodedata

from tunewright.base.numbers import CURRENCY, NUMBER

BOX = re.compile(r"\\(?:boxed|fbox)\s*")
HASHES = re.compile(rf"####[\s*]*(?P<line>(?:{CURRENCY}\s*)?(?P<rest>.*))")
SET_AS_TEXT = r"\\(?:text\w*|mathrm|mathbf|mbox)"
FORMULA_IN_PROSE = "|".join(
    [
        r"\$\$[^$]+\$\$",
        r"\$(?!\s)[^$\n]+(?<!\s)\$(?!\d)",  # as in Pandoc, so that "$5 and $7" is none
        r"\\\(.{1,500}?\\\)",
        r"\\\[(?s:.{1,500}?)\\\]",
        r"(?<![!-~])(?=[!-~]{0,200}?(?:\\[a-z]|[\d)]\^|[√π]))[!-~√π×]+",  # a word with LaTeX or a power
    ]
)
NUMBER_OR_FORMULA = re.compile(f"{FORMULA_IN_PROSE}|{NUMBER.pattern}")
FUNCTION = re.compile(
    rf"(?:{SET_AS_TEXT}|\\begin|\\end)\{{[^{{}}]*\}}|\\[a-zA-Z]+|(?<![a-z])(?:sqrt|sin|cos|tan|log|exp)(?![a-z])"
)
PROSE = re.compile(
    r"""[^\W\d]{4}                              # more letters in a row than a product of variables has
    | (?<![\w}]) [^\W\d]{2,} \ + [-\w$\\]       # a word, then another or a number
    | \d \ [^\W\d]{2}                           # a number, then a word
    | [^\W\d\0-\x7fα-ω²³]                       # a letter that is neither Latin nor Greek
    | [\n:]""",
    re.VERBOSE,
)
UNIT = re.compile(
    rf"(?<=\d)(?:\s*{SET_AS_TEXT}\{{[^\d{{}}]*\}}(?:\^\{{?[23]\}}?)?|(?: (?!pi\b)[^\W\d]{{2,}})+)$"
)
# Ways to set a number that do not change its value.
TYPOGRAPHY = [
    (re.compile(r"(?<=\d)(?:\{,\}|,\\!\s*)(?=\d)"), ","),
    (re.compile(r"(?<=\d)\\[,;! ](?=\d{3})"), "\u2009"),
    (re.compile(r"\\\$\s*"), ""),
    (re.compile(r"\\%"), "%"),
    (re.compile(r"\^\{?\\circ\}?"), "°"),
    (re.compile(r"(?<=\d)(?: ?(?:[ckm]m|in|ft)| m)\^\{?[23]\}?"), ""),
]
SIGNS = str.maketrans(
    {"－": "-", "．": ".", "٫": ".", "٬": ","}
    | {f: " " + unicodedata.normalize("NFKC", f).replace("⁄", "/") for f in "¼½¾⅓⅔⅛⅜⅝⅞"}
)


def marked_answer(text: str) -> str | None:
    """What stands in the last `\\boxed{}` or after the last `####`, if a text marks its answer."""
    boxes = list(BOX.finditer(text))
    at = text.rfind("####")
    if at > (boxes[-1].start() if boxes else -1) and (hashes := HASHES.match(_plain(text[at:]))):
        if is_formula(hashes["line"]):
            return _bare(hashes["line"])
        if number := NUMBER.match(hashes["rest"]):  # otherwise it is a heading, such as "#### Step 2"
            return number[0]
    return (_bare(_plain(_braced(text[boxes[-1].end() :]))) or None) if boxes else None


def final_answer(text: str, *, whole: bool = False) -> str | None:
    """The marked answer, or else the last number or LaTeX formula.

    With `whole`, a text without words, such as `x + 1`, is the answer as it stands.
    """
    if marked := marked_answer(text):
        return marked
    text = _plain(text).strip()
    if whole and is_formula(text):
        return _bare(text)
    found = [each[0] for each in NUMBER_OR_FORMULA.finditer(text) if re.search(r"[\d\\π+^]", each[0])]
    return _bare(found[-1]) if found else None


def is_formula(text: str) -> bool:
    """Whether a text is mathematics alone: it has digits or signs, and no words."""
    return bool(re.search(r"[\d\\π+=^]| - ", text)) and not PROSE.search(FUNCTION.sub("#", text))


def _plain(text: str) -> str:
    for pattern, replacement in TYPOGRAPHY if "\\" in text or "^" in text or "{" in text else ():
        text = pattern.sub(replacement, text)
    return text if text.isascii() else text.translate(SIGNS)


def _bare(answer: str) -> str:
    """Without delimiters, emphasis, a unit or the sentence's punctuation."""
    answer = re.sub(r"^\\[(\[]|\\[)\]]$", "", answer.lstrip(" *$\n").rstrip(".,;*$ \n")).strip().rstrip(".")
    return UNIT.sub("", re.sub(rf"^{SET_AS_TEXT}\{{([^{{}}]*)\}}$", r"\1", answer).strip())


def _braced(text: str) -> str:
    """What the brace at the start of `text` encloses. Without a brace, the first word."""
    if not text.startswith("{"):
        return re.split(r"[\s$]", text, maxsplit=1)[0]
    depth = 0
    for brace in re.finditer(r"\\.|[{}]", text):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return text[1 : brace.start()]
    return text[1:]
