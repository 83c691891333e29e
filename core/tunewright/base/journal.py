"""JSONL files that grow a line at a time. A kill can cut only the last line short."""

import io
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tunewright.base.files import atomic_file


@dataclass(frozen=True)
class Journal:
    path: Path
    ensure_ascii: bool = True  # False for files that people read

    def read(self, strict: bool = False) -> list[Any]:
        """The lines that are whole. With `strict`, one that is not is a ValueError."""
        return list(self.stream(strict))

    def stream(self, strict: bool = False) -> Iterator[Any]:
        """As `read`, a line at a time."""
        with self.path.open("rb") if self.path.exists() else io.BytesIO() as file:
            for text in file:
                try:
                    yield json.loads(text)
                except ValueError:
                    if strict and text.strip():
                        raise

    def append(self, *lines: Any) -> None:
        with self.path.open("a", encoding="utf-8", errors="backslashreplace") as file:
            file.write(self._text(lines))

    def replace(self, lines: Iterable[Any]) -> None:
        """Rewrite the file with these lines. Do this before appending to a file from an earlier process."""
        with atomic_file(self.path) as file:
            file.writelines(self._text([line]).encode(errors="backslashreplace") for line in lines)

    def _text(self, lines: Iterable[Any]) -> str:
        return "".join(json.dumps(line, ensure_ascii=self.ensure_ascii, default=str) + "\n" for line in lines)


def make_room(row: dict[str, Any], name: str) -> None:
    """Before a column is added to a user's row, move a value that is in its way to `previous_NAME`."""
    if row.get(name) not in (None, ""):
        make_room(row, f"previous_{name}")
        row[f"previous_{name}"] = row.pop(name)
