"""JSONL files that grow a line at a time. Every resumable file is one."""

import io
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

from tunewright.base.errors import InputError, check_format
from tunewright.base.files import BY_UMASK, atomic_file, output_opener

REMEDY = "Go on with the same ones, pick another --out, or delete that file."


@dataclass(frozen=True)
class Journal:
    """A kill can cut only the last line short, and the next line takes its place."""

    path: Path
    ensure_ascii: bool = True  # False for files that people read
    mode: int = BY_UMASK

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

    def begin(self, header: Mapping[str, Any], remedy: str = REMEDY) -> None:
        """Start the file with a line that says what decides its content, or go on under the same one.

        A key that the stored header lacks came later, and is not compared.
        """
        header = json.loads(self._text([{"format_version": 1, **header}]))
        stored = next(self.stream(), None) if self.path.exists() else header
        if not (isinstance(stored, dict) and "format_version" in stored):
            raise InputError(f"{self.path} is not Tunewright's, and is left as it is. Pick another --out.")
        check_format(stored, 1, self.path)
        if next(self.entries(), None) is None:
            self.replace([header])
        elif changed := [key for key, value in header.items() if stored.get(key, value) != value]:
            raise InputError(
                f"{self.path} holds unfinished work with other settings ({', '.join(changed)}). {remedy}"
            )

    def entries(self) -> Iterator[Any]:
        """The lines after the header."""
        return islice(self.stream(), 1, None)

    def append(self, *lines: Any) -> None:
        """Add all of these lines, or none if the disk is full."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        opener = output_opener(self.mode)
        with open(self.path, "a+b", opener=opener) as file:
            _drop_cut_line(file)
            size = file.seek(0, os.SEEK_END)
        try:
            with open(self.path, "ab", opener=opener) as file:
                file.write(self._text(lines).encode(errors="backslashreplace"))
        except OSError:
            os.truncate(self.path, size)
            raise

    def replace(self, lines: Iterable[Any]) -> None:
        """Rewrite the file with these lines."""
        with atomic_file(self.path, self.mode) as file:
            file.writelines(self._text([line]).encode(errors="backslashreplace") for line in lines)

    def _text(self, lines: Iterable[Any]) -> str:
        return "".join(json.dumps(line, ensure_ascii=self.ensure_ascii, default=str) + "\n" for line in lines)


def _drop_cut_line(file: BinaryIO) -> None:
    if size := file.seek(0, os.SEEK_END):
        file.seek(size - 1)
        if file.read(1) != b"\n":
            file.seek(0)
            file.truncate(sum(len(line) for line in file if line.endswith(b"\n")))


def make_room(row: dict[str, Any], name: str) -> None:
    """Before a column is added to a user's row, move a value that is in its way to `previous_NAME`."""
    if row.get(name) not in (None, ""):
        make_room(row, f"previous_{name}")
        row[f"previous_{name}"] = row.pop(name)
