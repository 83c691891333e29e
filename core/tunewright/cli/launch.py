"""`--processes N`: the same command line in N processes on this machine."""

import io
import logging
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack, redirect_stdout
from pathlib import Path

import click
import psutil

from tunewright.base.errors import RunError
from tunewright.base.process import sigterm_as_ctrl_c
from tunewright.compute.world import RENDEZVOUS, WorkerLost, launched_as

SECONDS_TO_FOLLOW = 20  # once one process has failed, for the others to notice and to record that


class Launch(Exception):
    """Ends the parsing of a command line that is to run in several processes."""

    def __init__(self, processes: int) -> None:
        self.processes = processes


def _ask_for_launch(context: click.Context, _: click.Parameter, processes: int) -> None:
    rank, size = launched_as()
    if processes > 1 and size == 1:
        raise Launch(processes)
    if rank:  # the first process speaks for all
        context.with_resource(redirect_stdout(io.StringIO()))
        logging.disable(logging.WARNING)


processes_flag = click.option(
    "--processes",
    type=click.IntRange(min=1),
    default=1,
    metavar="N",
    expose_value=False,
    callback=_ask_for_launch,
    help="Share the work among N processes, one for each GPU.",
)


def launch(arguments: Sequence[str], count: int) -> int:
    """Run a command line in `count` processes, and return its exit code.

    The first process has the terminal. The output of another is shown only if it caused a failure.
    """
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        logs = [Path(scratch, f"{rank}.log") for rank in range(count)]
        stack.enter_context(sigterm_as_ctrl_c())
        workers: list[subprocess.Popen[bytes]] = []
        stack.callback(_end, workers)
        for rank, log in enumerate(logs):
            output = stack.enter_context(log.open("wb")) if rank else None
            worker = subprocess.Popen(
                [sys.executable, "-P", "-m", "tunewright", *arguments],
                env=_environment(rank, count, Path(scratch, "store")),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
            workers.append(worker)
        codes = _wait(workers)
        for rank, code in enumerate(codes):
            if code and code != WorkerLost.exit_code:
                if rank == 0 and code > 0:
                    return code
                raise RunError(f"Process {rank + 1} of {count} {_fate(code, logs[rank])}")
        return int(any(codes))


def _environment(rank: int, count: int, store: Path) -> dict[str, str]:
    defaults = {
        "OMP_NUM_THREADS": max(1, (psutil.cpu_count(logical=False) or 1) // count),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "NCCL_SOCKET_IFNAME": "lo",
    }
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
    values = {**defaults, **os.environ, **place, RENDEZVOUS: store.as_uri()}
    return {name: str(value) for name, value in values.items()}


def _wait(workers: Sequence[subprocess.Popen[bytes]], seconds: float = math.inf) -> list[int | None]:
    """The exit codes. None for a process that is still running, after `seconds` or another's failure."""
    deadline = time.monotonic() + seconds
    while None in (codes := [worker.poll() for worker in workers]) and time.monotonic() < deadline:
        if any(codes):
            deadline = min(deadline, time.monotonic() + SECONDS_TO_FOLLOW)
        time.sleep(0.1)
    return codes


def _end(workers: Sequence[subprocess.Popen[bytes]]) -> None:
    """Ask the workers to stop, which saves a checkpoint, and kill those that take too long."""
    try:
        _wait(workers, 3)  # Ctrl-C has reached them too, and a second signal could cut their saving short
        for worker in workers:
            worker.terminate()
        _wait(workers, SECONDS_TO_FOLLOW)
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()


def _fate(code: int, log: Path) -> str:
    if code < 0:
        cause = " (the system does that when memory runs out)" if code == -signal.SIGKILL else ""
        return f"was ended by {signal.Signals(-code).name}{cause}. Add --resume to go on."
    said = log.read_text(errors="replace").strip().rpartition("Error: ")[2]
    return f"failed: {said[-1000:]}"
