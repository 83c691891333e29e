"""A Markdown page that is being written."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

NOTICE = "<!-- Written by `make docs` from the code. Edit the docstrings and help texts, not this page. -->"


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


def prose(text: str) -> str:
    """Outside backticks, a word such as <response> would be taken for an HTML tag and vanish."""
    return re.sub(r"`[^`]*`|<", lambda found: "&lt;" if found[0] == "<" else found[0], text)


def link(heading: str) -> str:
    """A link to a heading of the same page."""
    return f"[`{heading}`](#{heading.lower().replace(' ', '-')})"


def _cell(text: str) -> str:
    return " ".join(text.split()).replace("|", "\\|")
