"""Models' answers on disk, one small file each, so that processes can share the folder."""

import hashlib
import json
import logging
import os
from pathlib import Path
from typing import Any

from tunewright.base.files import write_atomic

log = logging.getLogger(__name__)

FORMAT_VERSION = 1


def cache_folder(name: str) -> Path:
    """The folder for one kind of cached file, under $TUNEWRIGHT_CACHE or ~/.cache/tunewright."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "tunewright"
    return Path(os.environ.get("TUNEWRIGHT_CACHE") or home).expanduser() / name


def digest(value: Any) -> str:
    """The SHA-256 of a JSON value, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


class AnswerCache:
    """Answers by the hash of their question, which is itself not stored. Without a folder it is off."""

    def __init__(self, folder: Path | None) -> None:
        self.folder = folder

    def get(self, key: str) -> Any:
        """The stored answer, or None if it is missing or damaged."""
        if self.folder is None:
            return None
        try:
            entry = json.loads((self.folder / key[:2] / f"{key}.json").read_bytes())
            return entry["answer"] if entry["format_version"] == FORMAT_VERSION else None
        except (OSError, ValueError, KeyError, TypeError):
            return None

    def put(self, key: str, answer: Any) -> None:
        """Store an answer. If the folder cannot be written, warn once and go on without a cache."""
        if self.folder is None:
            return
        entry = json.dumps({"format_version": FORMAT_VERSION, "answer": answer})
        try:
            write_atomic(self.folder / key[:2] / f"{key}.json", entry)
        except OSError as error:
            log.warning(f"Replies are not cached: {self.folder}: {error.strerror}.")
            self.folder = None
