"""What a publisher offers: it moves a finished bundle of files."""

from pathlib import Path
from typing import Protocol


class Publisher(Protocol):
    def check(self, target: str, *, public: bool) -> None:
        """Refuse a target that `publish` would refuse, and change nothing. A recipe asks before it trains."""

    def publish(self, bundle: Path, target: str, *, public: bool) -> str:
        """Move all of the folder `bundle` or none of it, and return where it now is."""
