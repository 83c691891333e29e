"""What the sandboxes that run on this machine share."""

import asyncio
import logging
import math
import os
import subprocess
import sys
import tempfile
import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from pydantic import PositiveInt

from tunewright import Context, Limits, Options, Program, ProgramResult, Ungraded
from tunewright_plugins.sandboxes.runtimes import Runtime, find_runtime
from tunewright_plugins.sandboxes.supervisor import STARTED, Supervisor

SCRATCH_BYTES = 16 << 20
log = logging.getLogger(__name__)


class LocalOptions(Options):
    workers: PositiveInt | None = None
    """Programs that run at once. By default one for each core, up to 8."""


@dataclass(frozen=True)
class Launch:
    """One program, laid out in a temporary folder."""

    runtime: Runtime
    limits: Limits
    source: Path
    stdin: Path
    scratch: Path

    def command(self, source: Path, scratch: Path) -> list[str]:
        """What runs inside the sandbox, where the two paths may differ from those outside."""
        seconds = math.ceil(self.limits.seconds) + 1
        ulimits = ["-c 0", f"-S -t {seconds}", f"-H -t {seconds + 1}", f"-f {SCRATCH_BYTES // 512}", "-n 256"]
        if sys.platform == "linux":  # macOS has no such limit, and relies on the supervisor
            ulimits.append(f"-d {self.limits.memory_mb << 10}")
        steps = [*(f"ulimit {limit}" for limit in ulimits), f"echo {STARTED.strip()} >&2", 'exec "$@"']
        return ["/bin/sh", "-c", " && ".join(steps), "sh", *self.runtime.command(source, scratch)]

    def spawn(self, command: Sequence[str], pass_fds: Sequence[int] = ()) -> subprocess.Popen[bytes]:
        with self.stdin.open("rb") as stdin:
            return subprocess.Popen(
                command,
                stdin=stdin,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                cwd=self.scratch,
                env={},
                pass_fds=pass_fds,
                start_new_session=True,
            )


class LocalSandbox(ABC):
    """The base class of sandboxes that run on this machine.

    Programs are watched from threads, because sampling can hold the event loop for seconds.
    """

    def __init__(self, options: LocalOptions, context: Context) -> None:
        self.pool = ThreadPoolExecutor(options.workers or min(os.cpu_count() or 1, 8), "sandbox")

    @abstractmethod
    def start(self, launch: Launch) -> subprocess.Popen[bytes]: ...

    async def run(self, program: Program, limits: Limits) -> ProgramResult:
        cancelled = threading.Event()
        try:
            return await asyncio.wrap_future(self.pool.submit(self._run, program, limits, cancelled))
        except OSError as error:
            raise Ungraded(f"the sandbox did not start ({error})") from error
        finally:
            cancelled.set()

    def close(self) -> None:
        self.pool.shutdown(cancel_futures=True)

    def _run(self, program: Program, limits: Limits, cancelled: threading.Event) -> ProgramResult:
        runtime = find_runtime(program.language, program.packages)
        with tempfile.TemporaryDirectory(prefix="tunewright-", ignore_cleanup_errors=True) as name:
            folder = Path(name).resolve()
            launch = Launch(runtime, limits, folder / runtime.file_name, folder / "stdin", folder / "scratch")
            launch.scratch.mkdir()
            for path, text in ((launch.source, program.source), (launch.stdin, program.stdin)):
                path.write_bytes(text.encode(errors="replace"))
                path.chmod(0o444)
            with self.start(launch) as process:
                return Supervisor(process, limits).wait(cancelled)


class Unsafe(LocalSandbox):
    """No isolation: only the limits, and an empty environment."""

    def __init__(self, options: LocalOptions, context: Context) -> None:
        super().__init__(options, context)
        log.warning("The sandbox 'unsafe' isolates nothing: the model's code has your files and network.")

    def start(self, launch: Launch) -> subprocess.Popen[bytes]:
        return launch.spawn(launch.command(launch.source, launch.scratch))
