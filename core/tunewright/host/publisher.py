"""What a publisher offers: it moves a finished bundle of files."""

from pathlib import Path
from typing import Protocol


class Publisher(Protocol):
    """Sends a finished bundle of files to a destination, such as the Hugging Face Hub."""

    def check(self, target: str, *, public: bool) -> None:
        """Raise an error if `publish` would refuse this target. A recipe calls this before it trains."""

    def publish(self, bundle: Path, target: str, *, public: bool) -> str:
        """Move all of the folder `bundle` or none of it, and return where it now is."""
