"""Writing values as text, and comparing texts whatever their letter case and spacing."""

import hashlib
import json
import unicodedata
from typing import Any


def fold_text(text: str) -> str:
    """A label or a prompt without its letter case and spacing."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def fold_answer(text: str) -> str:
    """As `fold_text`, and without the quotes, emphasis or final full stop that models add to an answer."""
    folded = fold_text(text)
    return folded.rstrip(". ").strip("\"'`“”*").rstrip(". ") or folded


def fold_value(value: Any) -> str:
    """As `fold_text`, for any JSON value."""
    return fold_text(value) if isinstance(value, str) else json.dumps(value, sort_keys=True, default=str)


def short_hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:16]


def as_text(value: Any) -> str:
    """A text as it is, and any other value as JSON."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
