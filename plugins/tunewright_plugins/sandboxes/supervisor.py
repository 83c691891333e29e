"""Watching one process tree until it ends or passes a limit, and then ending all of it."""

import os
import selectors
import signal
import subprocess
import threading
import time
from contextlib import suppress

import psutil

from tunewright import Limits, ProgramResult, Ungraded
from tunewright.play.sandbox import Ending

# Printed inside the sandbox before the program starts, so that no program can pass for an outage.
STARTED = "started\n"
POLL_SECONDS = 0.05
WRAPPERS = 2  # the processes that a sandbox may put above the program


class Supervisor:
    """Watches a process tree and enforces its limits.

    `process` leads its own session, and its stdout and stderr are pipes.
    """

    def __init__(self, process: subprocess.Popen[bytes], limits: Limits) -> None:
        assert process.stdout and process.stderr
        self.process = process
        self.limits = limits
        self.began = time.monotonic()
        self.stdout, self.stderr = bytearray(), bytearray()
        self.pipes = selectors.DefaultSelector()
        self.pipes.register(process.stdout, selectors.EVENT_READ, self.stdout)
        self.pipes.register(process.stderr, selectors.EVENT_READ, self.stderr)
        self.root = psutil.Process(process.pid)
        self.seen: set[psutil.Process] = set()

    def wait(self, cancelled: threading.Event) -> ProgramResult:
        try:
            stopped = self._watch(cancelled)
        finally:
            self._kill()
            self.pipes.close()
        _, started, stderr = self.stderr.partition(STARTED.encode())
        if not started:
            cause = self.stderr.decode(errors="replace").strip()[:300] or "no message"
            raise Ungraded(f"the sandbox did not start ({cause})")
        code = self.process.returncode
        if stopped is None and code in (-signal.SIGXCPU, 128 + signal.SIGXCPU):
            stopped = "timeout"
        size = self.limits.output_bytes
        return ProgramResult(
            stopped or "exited",
            None if stopped else code,
            self.stdout[:size].decode(errors="replace"),
            stderr[:size].decode(errors="replace"),
            time.monotonic() - self.began,
        )

    def _watch(self, cancelled: threading.Event) -> Ending | None:
        """The limit that was passed, if one was."""
        next_look = self.began + POLL_SECONDS
        while True:
            exited = self.process.poll() is not None
            was_read = self._read(0 if exited else POLL_SECONDS)
            if max(len(self.stdout), len(self.stderr) - len(STARTED)) > self.limits.output_bytes:
                return "output"
            if exited and not was_read:
                return None
            now = time.monotonic()
            if cancelled.is_set() or now - self.began > self.limits.wall_seconds:
                return "timeout"
            if now >= next_look:
                if stopped := self._measure():
                    return stopped
                next_look = time.monotonic() + POLL_SECONDS

    def _read(self, timeout: float) -> bool:
        if not self.pipes.get_map():
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(timeout)
            return False
        ready = self.pipes.select(timeout)
        for key, _ in ready:
            if chunk := os.read(key.fd, 65536):
                key.data.extend(chunk)
            else:
                self.pipes.unregister(key.fileobj)
        return bool(ready)

    def _measure(self) -> Ending | None:
        """Measure the process tree as a whole, since the kernel's limits apply to each process alone."""
        with suppress(psutil.Error):
            self.seen.update([self.root, *self.root.children(recursive=True)])
        self.seen = set(filter(psutil.Process.is_running, self.seen))
        seconds = memory = threads = 0
        for member in self.seen:
            with suppress(psutil.Error), member.oneshot():
                seconds += sum(member.cpu_times()[:4])
                memory += member.memory_info().rss
                threads += member.num_threads()
        if memory > self.limits.memory_mb << 20:
            return "memory"
        if threads > self.limits.processes + WRAPPERS:
            return "processes"
        return "timeout" if seconds > self.limits.seconds else None

    def _kill(self) -> None:
        if self.process.returncode is None:
            self._measure()
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        for member in self.seen:
            with suppress(psutil.Error):
                member.kill()
        self.process.wait()
        deadline = time.monotonic() + 5
        while any(map(_is_alive, self.seen)) and time.monotonic() < deadline:
            time.sleep(0.005)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return False
