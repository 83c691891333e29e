"""What every sandbox must do. Each program is bounded, and touches only what the check has set up."""

import asyncio
import secrets
import socket
import tempfile
from pathlib import Path
from typing import Any

from tunewright.base.errors import Ungraded
from tunewright.host.registry import Registry
from tunewright.operations.keywords import open_context
from tunewright.play.sandbox import Limits, Program, ProgramResult, Sandbox


def check_sandbox(
    name: str, *, isolates: bool = True, registry: Registry | None = None, **settings: Any
) -> None:
    """Raise AssertionError unless the sandbox runs Python soundly. Keywords are the fields of `Settings`.

    With `isolates`, a program must also fail to reach a file and a loopback port of this process.
    """
    with open_context(settings, "The settings", registry) as context:
        sandbox = context.sandbox(name)
        context.wait(_check_results(sandbox))
        context.wait(_check_limits(sandbox))
        if isolates:
            context.wait(_check_isolation(sandbox))


async def _run(sandbox: Sandbox, source: str, stdin: str = "", **limits: Any) -> ProgramResult:
    return await sandbox.run(Program("python", source, stdin), Limits(**limits))


async def _check_results(sandbox: Sandbox) -> None:
    echo = "import sys; print(input()); print('note', file=sys.stderr)"
    words = ["one", "twö 🙂", "three"]
    results = await asyncio.gather(*(_run(sandbox, echo, word) for word in words))
    for word, result in zip(words, results, strict=True):
        assert (result.ok, result.stdout, result.stderr) == (True, f"{word}\n", "note\n"), (
            f"A program that echoes {word!r} gave {result}."
        )
    result = await _run(sandbox, "raise SystemExit(3)")
    assert (result.status, result.exit_code) == ("exited", 3), f"The exit code 3 was lost: {result}."
    result = await _run(sandbox, "raise ValueError('oops')")
    assert not result.ok and "oops" in result.stderr, f"A program that raises must fail, and gave {result}."
    mark = "import os; print(os.path.exists('mark')); open('mark', 'w')"
    seen = [(await _run(sandbox, mark)).stdout for _ in range(2)]
    assert seen == ["False\n"] * 2, "A program found the files of an earlier one."
    try:
        result = await sandbox.run(Program("no-such-language", ""), Limits())
    except Ungraded:
        return
    raise AssertionError(f"A missing language is not the program's fault. Raise Ungraded, not {result}.")


async def _check_limits(sandbox: Sandbox) -> None:
    busy, asleep, loud, greedy = await asyncio.gather(
        _run(sandbox, "import time\nwhile time.process_time() < 10: pass", seconds=0.3),
        _run(sandbox, "import time; time.sleep(10)", seconds=0.3),
        _run(sandbox, "print('x' * 100_000)", output_bytes=1000),
        _run(sandbox, "import time; held = b'x' * (400 << 20); time.sleep(2)", memory_mb=128),
    )
    assert busy.status == asleep.status == "timeout", f"The time limit did not hold: {busy}, {asleep}."
    assert loud.status == "output" and len(loud.stdout) <= 1000, "The output limit did not hold."
    assert not greedy.ok, "The memory limit did not hold."


async def _check_isolation(sandbox: Sandbox) -> None:
    with tempfile.TemporaryDirectory() as folder, socket.create_server(("127.0.0.1", 0)) as listener:
        secret, path = secrets.token_hex(), Path(folder, "secret")
        path.write_text(secret)
        result = await _run(sandbox, f"print(open({str(path)!r}).read())")
        assert secret not in result.stdout, "A program read a file outside the sandbox."
        await _run(sandbox, f"open({str(path)!r}, 'w').write('changed')")
        assert path.read_text() == secret, "A program changed a file outside the sandbox."
        result = await _run(sandbox, f"import socket; socket.create_connection({listener.getsockname()}, 2)")
        assert not result.ok, "A program reached a port outside the sandbox."
