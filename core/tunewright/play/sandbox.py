"""What a sandbox offers: run an untrusted program within limits."""

import sys
from dataclasses import dataclass
from typing import Literal, Protocol

Ending = Literal["exited", "timeout", "memory", "processes", "output"]


@dataclass(frozen=True)
class Program:
    """Source code to run in a sandbox, with its language and its standard input."""

    language: str  # the built-in sandboxes know "python", "javascript" and "julia"
    source: str
    stdin: str = ""
    packages: bool = False  # whether Python may read and import the installed packages


@dataclass(frozen=True)
class Limits:
    """The resources that a sandboxed program may use, counted together with all that it starts."""

    seconds: float = 10.0  # of CPU time, so that a busy machine fails no program
    memory_mb: int = 1024
    processes: int = 32  # threads count too
    output_bytes: int = 65536  # for each of stdout and stderr

    @property
    def wall_seconds(self) -> float:
        """The wall-clock time after which a program is stopped even if it uses no CPU time."""
        return 3 * self.seconds + 1


@dataclass(frozen=True)
class ProgramResult:
    """The outcome of running a program in a sandbox.

    `status` is "exited", or names the limit at which the sandbox stopped the program. A program that is
    refused memory or a process may also fail by itself, and its status is then "exited".
    """

    status: Ending
    exit_code: int | None = None  # None unless it exited
    stdout: str = ""
    stderr: str = ""
    seconds: float = 0.0

    @property
    def ok(self) -> bool:
        """Whether the program ended by itself with the exit code 0."""
        return self.status == "exited" and self.exit_code == 0


class Sandbox(Protocol):
    """Runs untrusted programs in isolation and within limits."""

    async def run(self, program: Program, limits: Limits) -> ProgramResult:
        """Run a program and return its result, whatever it does. None of its processes outlives the call.

        Raises Ungraded when the sandbox itself fails or does not have the language.
        """


def default_sandbox() -> str:
    return "sandbox-exec" if sys.platform == "darwin" else "bubblewrap"
