"""Counting the tokens that Tinker bills, and holding them under the cap."""

import json
from pathlib import Path
from typing import Literal

from tunewright import InputError, RunError
from tunewright.base.files import write_json

Kind = Literal["prefill", "sample", "train"]

FORMAT_VERSION = 1


class Meter:
    """Tokens are counted before they are sent, so neither a kill nor requests in flight can pass the cap."""

    def __init__(self, cap: int | None) -> None:
        self.cap = cap
        self.used: dict[Kind, int] = {"prefill": 0, "sample": 0, "train": 0}
        self._path: Path | None = None

    @property
    def total(self) -> int:
        """The tokens of all kinds."""
        return sum(self.used.values())

    def keep_in(self, path: Path) -> None:
        """Go on from the counts in a run's file, and write every change to it."""
        self._path = path
        if not path.exists():
            return
        try:
            stored = json.loads(path.read_bytes())
            if stored["format_version"] != FORMAT_VERSION:
                raise InputError(f"{path} has the format {stored['format_version']!r}. Upgrade Tunewright.")
            self.used = {kind: int(stored[kind]) for kind in self.used}
        except (ValueError, TypeError, KeyError) as error:
            raise InputError(f"{path} is damaged ({error!r}). Delete it to count from zero.") from error

    def charge(self, prefill: int = 0, sample: int = 0, train: int = 0) -> None:
        """Count the most that a request can use, or refuse it."""
        needed = prefill + sample + train
        if self.cap is not None and self.total + needed > self.cap:
            raise RunError(
                f"The next request to Tinker needs up to {needed:,} tokens, and {self.total:,} of the cap of "
                f"{self.cap:,} are used or set aside. Raise -o backend.token_cap. "
                "A run then goes on from its last checkpoint with --resume."
            )
        self._add({"prefill": prefill, "sample": sample, "train": train})

    def refund(self, sample: int) -> None:
        """Take back the tokens that a reply was allowed and did not use."""
        self._add({"sample": -sample})

    def _add(self, tokens: dict[Kind, int]) -> None:
        for kind, count in tokens.items():
            self.used[kind] += count
        if self._path:
            write_json(
                self._path, {"format_version": FORMAT_VERSION} | {str(k): n for k, n in self.used.items()}
            )
