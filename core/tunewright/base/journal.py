"""JSONL files that grow a line at a time. A kill can cut only the last line short."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tunewright.base.files import write_atomic


@dataclass(frozen=True)
class Journal:
    path: Path
    ensure_ascii: bool = True  # False for files that people read

    def read(self, strict: bool = False) -> list[Any]:
        """The lines that are whole. With `strict`, one that is not is a ValueError."""
        lines = []
        for text in self.path.read_bytes().splitlines() if self.path.exists() else ():
            try:
                lines.append(json.loads(text))
            except ValueError:
                if strict and text.strip():
                    raise
        return lines

    def append(self, *lines: Any) -> None:
        with self.path.open("a", encoding="utf-8", errors="backslashreplace") as file:
            file.write(self._text(lines))

    def replace(self, lines: Iterable[Any]) -> None:
        """Rewrite the file with these lines. Do this before appending to a file from an earlier process."""
        write_atomic(self.path, self._text(lines))

    def _text(self, lines: Iterable[Any]) -> str:
        return "".join(json.dumps(line, ensure_ascii=self.ensure_ascii, default=str) + "\n" for line in lines)
