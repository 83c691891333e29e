"""Writing values as text, splitting text into words, and comparing texts whatever their case and spacing."""

import hashlib
import json
import math
import re
import unicodedata
from collections.abc import Container
from typing import Any

import regex

FULL_STOPS = ".。।۔։።။។"
LIST_SEPARATORS = ",;|、，"
ENCLOSING_MARKS = frozenset(
    ['""', "''", "``", "**", "“”", "””", "‘’", "„“", "„”", "«»", "»«", "「」", "『』"]
)
NOT_RAISED_OR_LOWERED = re.compile("[^²³¹\u2070-\u209f]+")  # NFKC would make 102 of 10²


def fold_text(text: str) -> str:
    """Normalise the letter case and spacing of a label or a prompt, for comparison."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def fold_label(text: str) -> str:
    """A label without its letter case, spacing and final full stop. Any other difference makes two labels."""
    if not text.isascii():
        text = NOT_RAISED_OR_LOWERED.sub(lambda part: unicodedata.normalize("NFKC", part[0]), text)
    folded = " ".join(text.casefold().split())
    return folded.rstrip(FULL_STOPS + " ") or folded


def fold_answer(text: str, labels: Container[str] = ()) -> str:
    """As `fold_label`, and without the quotes or emphasis that models put around an answer.

    Marks go in pairs, so `A*` stays. So do the marks of a text that is one of the folded `labels`.
    """
    folded = fold_label(text)
    while (
        folded not in labels and folded[:1] + folded[-1:] in ENCLOSING_MARKS and folded.strip(folded[0] + " ")
    ):
        if not (inner := fold_label(folded[1:-1])):
            break
        folded = inner
    return folded


def fold_items(text: str) -> list[str]:
    """The folded labels of a JSON list, or of a text with commas, semicolons, bars or lines between."""
    try:
        items = json.loads(text)
    except (ValueError, RecursionError):
        items = None
    if not isinstance(items, list):
        items = re.split(f"[{LIST_SEPARATORS}\n]", "\n".join(map(fold_answer, text.splitlines())).strip("[]"))
    return [label for item in items if (label := fold_answer(as_text(item)))]


def fold_value(value: Any) -> str:
    """As `fold_text`, for any JSON value."""
    return fold_text(value) if isinstance(value, str) else json.dumps(value, sort_keys=True, default=str)


def short_hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:16]


def as_text(value: Any) -> str:
    """A text as it is, and any other value as JSON."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def split_thought(reply: str) -> tuple[str, str]:
    """A reply's reasoning, and its answer. A reply that ends inside its reasoning has no answer."""
    thought, closed, answer = reply.rpartition("</think>")
    if not closed:
        if not reply.lstrip().startswith("<think>"):
            return "", reply
        thought, answer = reply, ""
    return thought.strip().removeprefix("<think>").strip(), answer.lstrip()


# Scripts without spaces, with the usual number of characters in a word.
HAN, KANA = r"\p{Han}", r"\p{Hiragana}\p{Katakana}ー"
ALPHABETS = r"\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
WORD_LENGTHS = {
    regex.compile(rf"[{script}]"): size for script, size in ((HAN, 1.5), (KANA, 3), (ALPHABETS, 4))
}
UNSPACED = HAN + KANA + ALPHABETS
UNSPACED_RUN = regex.compile(rf"\p{{P}}*+[{UNSPACED}][{UNSPACED}\p{{P}}]*")
WORD = regex.compile(rf"([[{ALPHABETS}]&&\w]+)|[{HAN}{KANA}]|[\w--[{UNSPACED}]]+", regex.VERSION1)


def split_words(text: str) -> list[str]:
    """The folded words of a text, for measuring how far two texts overlap.

    In Chinese and Japanese each character counts as a word. Thai, Lao, Khmer and Burmese have few letters,
    which any two sentences share, so there each two neighbouring letters do.
    """
    words = []
    for found in WORD.finditer(fold_text(text)):
        letters = regex.findall(r"\X", found[1]) if found[1] else []
        words += [a + b for a, b in zip(letters, letters[1:], strict=False)] or [found[0]]
    return words


def count_words(text: str) -> int:
    """How many words a text has. For scripts without spaces it is an estimate from the characters."""
    if text.isascii():
        return len(text.split())
    estimate = sum(len(script.findall(text)) / size for script, size in WORD_LENGTHS.items())
    return len(UNSPACED_RUN.sub(" ", text).split()) + math.ceil(estimate)
