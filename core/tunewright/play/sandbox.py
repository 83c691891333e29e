"""What a sandbox offers: run an untrusted program within limits."""

import sys
from dataclasses import dataclass
from typing import Literal, Protocol

Ending = Literal["exited", "timeout", "memory", "processes", "output"]


@dataclass(frozen=True)
class Program:
    language: str  # the built-in sandboxes know "python", "javascript" and "julia"
    source: str
    stdin: str = ""


@dataclass(frozen=True)
class Limits:
    """For the program and all that it starts, together."""

    seconds: float = 10.0  # of CPU time, so that a busy machine fails no program
    memory_mb: int = 1024
    processes: int = 32  # threads count too
    output_bytes: int = 65536  # for each of stdout and stderr

    @property
    def wall_seconds(self) -> float:
        """When a program that waits, and so uses no CPU time, is stopped."""
        return 3 * self.seconds + 1


@dataclass(frozen=True)
class ProgramResult:
    """`status` is "exited", or the limit at which the sandbox stopped the program.

    A program that is refused memory or a process may also fail by itself, and has then "exited".
    """

    status: Ending
    exit_code: int | None = None  # None unless it exited
    stdout: str = ""
    stderr: str = ""
    seconds: float = 0.0

    @property
    def ok(self) -> bool:
        return self.status == "exited" and self.exit_code == 0


class Sandbox(Protocol):
    async def run(self, program: Program, limits: Limits) -> ProgramResult:
        """Whatever the program does gives a result, and none of its processes outlives the call.

        Raises Ungraded when the sandbox itself fails or lacks the language.
        """


def default_sandbox() -> str:
    return "sandbox-exec" if sys.platform == "darwin" else "bubblewrap"
