"""Users' text in a card, where Markdown and HTML in it must mean nothing."""

import re
from typing import Any


def _ticks(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def code(value: Any) -> str:
    """Users' text goes into code spans and fences, where Markdown and HTML mean nothing."""
    text = " ".join(str(value).split())
    ticks, pad = _ticks(text, 1), " " if "`" in text else ""
    return f"{ticks}{pad}{text}{pad}{ticks}"


def cell(value: Any) -> str:
    return code(value).replace("|", r"\|")


def fence(text: str, language: str = "text") -> str:
    ticks = _ticks(text, 3)
    return f"{ticks}{language}\n{text.rstrip()}\n{ticks}"
