"""Writing values as text, and comparing texts whatever their letter case and spacing."""

import hashlib
import json
import re
import unicodedata
from collections.abc import Container
from typing import Any

FULL_STOPS = ".。।۔։።။។"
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
        items = re.split("[,;|、\n]", "\n".join(map(fold_answer, text.splitlines())).strip("[]"))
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
