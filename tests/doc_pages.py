"""The code blocks of a Markdown page, and the commands in them."""

import re
import shlex
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

ROOT = Path(__file__).parent.parent
PAGES = [
    page for pattern in ("*.md", "docs/*.md", "examples/*/README.md") for page in sorted(ROOT.glob(pattern))
]
BLOCK = re.compile(
    r"^(?: *<!-- (?P<mark>file|not run): (?P<note>[^\n]+?) -->\n+)?"
    r"(?P<indent> *)(?P<fence>````*)(?P<language>\w*)\n(?P<text>.*?)^(?P=indent)(?P=fence)$",
    re.MULTILINE | re.DOTALL,
)
SHELLS = ("sh", "bash", "")
FILE_TOOLS = ("cat", "cp", "tail")


@dataclass(frozen=True)
class Block:
    language: str
    text: str
    file: str | None  # the name to save it under
    runs: bool

    def lines(self):
        """The words of each shell line that calls Tunewright, pip or one of `FILE_TOOLS`."""
        lines = self.text.replace("\\\n", " ").splitlines() if self.language in SHELLS else []
        call = rf"^(\w+=\S+ )*(tunewright|pip|{'|'.join(FILE_TOOLS)}) |-m tunewright "
        calls = [line for line in lines if re.search(call, line)]
        return [shlex.split(line, comments=True) for line in calls]

    def commands(self):
        return [arguments(words) for words in self.lines() if words[0] not in ("pip", *FILE_TOOLS)]


def arguments(words):
    """What follows `tunewright`, up to a pipe or a redirection."""
    after = words[words.index("tunewright") + 1 :]
    return list(takewhile(lambda word: word not in ("|", ">", "<", "&", "&&", "||"), after))


def blocks(text):
    return [
        Block(
            found["language"],
            re.sub(f"^{found['indent']}", "", found["text"], flags=re.MULTILINE),
            found["note"] if found["mark"] == "file" else None,
            found["mark"] is None,
        )
        for found in BLOCK.finditer(text)
    ]


def anchors(text):
    """The link targets that GitHub gives a page's headings."""
    without_code_or_links = re.sub(r"\]\(.*?\)", "", BLOCK.sub("", text))
    headings = re.findall(r"^#+ (.+)", without_code_or_links, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
