"""The processes that share a run. Each runs the same steps on its share of the work."""

import os
from collections.abc import Sequence
from typing import TypeVar

from tunewright.base.errors import RunError

T = TypeVar("T")

RENDEZVOUS = "TUNEWRIGHT_RENDEZVOUS"  # the variable in which `--processes` says where the processes meet


class WorkerLost(RunError):
    """Another process is gone. The exit code tells a launcher that this one is not the cause."""

    exit_code = 75


class World:
    """This one stands alone. A backend that can connect processes overrides `rank`, `size` and `gather`."""

    rank = 0
    size = 1

    def gather(self, value: T) -> list[T]:
        """Every process's value, in rank order, on every process."""
        return [value]

    def broadcast(self, value: T) -> T:
        """The first process's value, on every process."""
        return self.gather(value)[0]

    def share(self, items: Sequence[T]) -> Sequence[T]:
        """This process's part, which may be empty. Neighbours stay together, as they may share a prefix."""
        start, end = (-(-len(items) * rank // self.size) for rank in (self.rank, self.rank + 1))
        return items[start:end]

    def join(self, share: Sequence[T]) -> list[T]:
        """All processes' parts, put together again."""
        return [item for part in self.gather(share) for item in part]


def launched_as() -> tuple[int, int]:
    """This process's rank and the number of processes, as torchrun or `--processes` has set them."""
    rank, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    return (int(rank), int(size)) if rank.isdigit() and size.isdigit() else (0, 1)
