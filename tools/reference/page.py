"""A Markdown page that is being written."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

NOTICE = (
    "<!-- Written by `make docs` from the code. Edit the docstrings, help texts and notes.md instead. -->"
)


@dataclass
class Page:
    """A page's paragraphs, and the things on it that have no description."""

    name: str
    paragraphs: list[str] = field(default_factory=list)
    undocumented: list[str] = field(default_factory=list)

    def add(self, *paragraphs: str) -> None:
        self.paragraphs += filter(None, paragraphs)

    def add_table(self, header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
        """Add a table, unless it has no rows."""
        lines = [header, ["---"] * len(header), *rows]
        if rows:
            self.add("\n".join(f"| {' | '.join(map(_cell, line))} |" for line in lines))

    def described(self, thing: str, description: str | None) -> str:
        """The description as Markdown. If there is none, `thing` is noted as undocumented."""
        if not description:
            self.undocumented.append(thing)
        return prose(description or "")

    def text(self) -> str:
        return "\n\n".join([NOTICE, *self.paragraphs]) + "\n"


@cache
def notes() -> dict[str, str]:
    """The sections of notes.md, by a plugin's kind and name, such as `command eval`."""
    text = Path(__file__).with_name("notes.md").read_text(encoding="utf-8")
    sections = (section.partition("\n") for section in text.split("\n## ")[1:])
    return {heading: body.strip() for heading, _, body in sections}


def prose(text: str) -> str:
    """Outside backticks, a word such as <response> would be taken for an HTML tag and vanish."""
    return re.sub(r"`[^`]*`|<", lambda found: "&lt;" if found[0] == "<" else found[0], text)


def link(heading: str) -> str:
    """A link to a heading of the same page."""
    return f"[`{heading}`](#{heading.lower().replace(' ', '-')})"


def _cell(text: str) -> str:
    return " ".join(text.split()).replace("|", "\\|")
