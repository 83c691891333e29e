"""Judges' answers on disk, one small file each, so that processes can share the folder."""

import hashlib
import json
import logging
import os
from pathlib import Path
from typing import Any

from tunewright.base.files import write_atomic

log = logging.getLogger(__name__)

FORMAT_VERSION = 1


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


def default_folder() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "tunewright"
    return Path(os.environ.get("TUNEWRIGHT_CACHE") or home).expanduser() / "judges"


class AnswerCache:
    """Holds the answers only: a question is kept as its hash. Without a folder it holds nothing."""

    def __init__(self, folder: Path | None) -> None:
        self.folder = folder

    def get(self, key: str) -> Any:
        """None also for a damaged entry, which the next answer replaces."""
        if self.folder is None:
            return None
        try:
            entry = json.loads((self.folder / key[:2] / f"{key}.json").read_bytes())
            return entry["answer"] if entry["format_version"] == FORMAT_VERSION else None
        except (OSError, ValueError, KeyError, TypeError):
            return None

    def put(self, key: str, answer: Any) -> None:
        if self.folder is None:
            return
        entry = json.dumps({"format_version": FORMAT_VERSION, "answer": answer})
        try:
            write_atomic(self.folder / key[:2] / f"{key}.json", entry)
        except OSError as error:
            log.warning(f"The judge's replies are not cached: {self.folder}: {error.strerror}.")
            self.folder = None
