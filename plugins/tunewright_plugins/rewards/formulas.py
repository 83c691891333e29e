"""Comparing formulas in a process of its own, where one that takes too long can be stopped."""

import json
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

from tunewright import Ungraded

WORKER = Path(__file__).with_name("formula_worker.py")


class FormulaChecker:
    """The process starts with the first comparison, and again after one that it did not survive."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[str] | None = None
        self._lock = threading.Lock()

    def equal(self, given: str, due: str, tolerance: float | None, seconds: float) -> bool:
        """Whether two LaTeX formulas have one value. Raises TimeoutError after that many CPU seconds."""
        with self._lock:
            process = self._process = self._process or _start()
            assert process.stdin and process.stdout
            with suppress(BrokenPipeError):
                print(json.dumps([given, due, tolerance, seconds]), file=process.stdin, flush=True)
            if answer := process.stdout.readline():
                return bool(json.loads(answer))
            code = process.wait()
            self.close()
        if code == -signal.SIGPROF:
            raise TimeoutError
        raise Ungraded(f"math-verify's process ended with the code {code}; check `import math_verify`")

    def close(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            with suppress(BrokenPipeError), process:
                process.kill()


def _start() -> subprocess.Popen[str]:
    # -P keeps this folder off the path, where numbers.py would hide the standard library's.
    return subprocess.Popen(
        [sys.executable, "-P", WORKER],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
        start_new_session=True,  # Ctrl-C lets a step finish, and its grading with it
    )
