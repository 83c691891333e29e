"""The processes that share a run. Each runs the same steps on its share of the work."""

import os
from collections.abc import Sequence
from typing import TypeVar

from tunewright.base.errors import RunError

T = TypeVar("T")

RENDEZVOUS = "TUNEWRIGHT_RENDEZVOUS"
"""The environment variable through which `--processes` tells its processes where to meet."""


class WorkerLost(RunError):
    """Raised when another process of the run has died. Its exit code shows that this one is not at fault."""

    exit_code = 75


class World:
    """The group of processes that share a run. This base class is a single process.

    A backend that can connect several processes overrides `rank`, `size` and `gather`.
    """

    rank = 0
    size = 1

    def gather(self, value: T) -> list[T]:
        """Collect a value from every process, and return the list, in rank order, in each of them."""
        return [value]

    def broadcast(self, value: T) -> T:
        """Return the first process's value in every process."""
        return self.gather(value)[0]

    def share(self, items: Sequence[T]) -> Sequence[T]:
        """Return this process's part of `items`, which may be empty.

        Each part is contiguous, since neighbouring items may share a prefix.
        """
        start, end = (-(-len(items) * rank // self.size) for rank in (self.rank, self.rank + 1))
        return items[start:end]

    def join(self, share: Sequence[T]) -> list[T]:
        """Concatenate the parts of all processes. This undoes `share`."""
        return [item for part in self.gather(share) for item in part]


def launched_as() -> tuple[int, int]:
    """This process's rank and the number of processes, as torchrun or `--processes` has set them."""
    rank, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    return (int(rank), int(size)) if rank.isdigit() and size.isdigit() else (0, 1)
