"""Every program here is bounded, so that a limit which failed would harm nothing."""

import asyncio
import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests.programs import SANDBOX, need
from tunewright import Context, InputError, Limits, Program, Ungraded
from tunewright_plugins.sandboxes.seatbelt import profile_arguments

ISOLATING = "sandbox-exec" if sys.platform == "darwin" else "bubblewrap"
linux = pytest.mark.skipif(sys.platform != "linux", reason="bubblewrap is for Linux")


@pytest.fixture(scope="module")
def context():
    with Context() as context:
        yield context


@pytest.fixture
def run(context):
    def run(source, sandbox=ISOLATING, language="python", stdin="", **limits):
        if sandbox == ISOLATING:
            need(SANDBOX)
        return context.wait(context.sandbox(sandbox).run(Program(language, source, stdin), Limits(**limits)))

    return run


@pytest.fixture(params=[ISOLATING, "unsafe"])
def sandbox(request):
    return request.param


class Sleeper:
    """A sleep of a length that no other process has, by which it can be found."""

    def __init__(self):
        self.length = f"20.{secrets.randbelow(10**9)}"
        self.start = (
            f"import subprocess; subprocess.Popen(['/bin/sleep', '{self.length}'], start_new_session=True)\n"
        )

    def alive(self):
        return any(p.info["cmdline"] == ["/bin/sleep", self.length] for p in psutil.process_iter(["cmdline"]))


def eventually(condition):
    deadline = time.monotonic() + 15
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


def test_streams_and_exit_code_come_back(run, sandbox):
    source = "import sys; print(input()[::-1]); print('oh', file=sys.stderr); sys.exit(3)"
    result = run(source, sandbox, stdin="zé\n")
    assert (result.status, result.exit_code, result.stdout, result.stderr) == ("exited", 3, "éz\n", "oh\n")


def test_the_environment_is_empty(run, sandbox, monkeypatch):
    monkeypatch.setenv("TEST_SECRET", "1")
    names = run("import os; print(*os.environ)", sandbox).stdout.split()
    assert set(names) <= {"LC_CTYPE", "__CF_USER_TEXT_ENCODING"}  # the interpreter sets these itself


def test_the_users_files_are_out_of_reach(run, tmp_path):
    file = tmp_path / "private.txt"
    file.write_text("private")
    source = f"print(open({str(file)!r}).read())"
    assert run(source, "unsafe").stdout == "private\n"
    assert not run(source).ok
    assert not run(f"open({str(file)!r}, 'w').write('changed')").ok
    assert file.read_text() == "private"


def test_a_project_among_the_interpreters_libraries_is_hidden(run, tmp_path, monkeypatch):
    project = tmp_path / "lib" / "project"
    project.mkdir(parents=True)
    for file in (project / "answers.txt", project.parent / "library.txt"):
        file.write_text("42")
    runtimes = sys.modules["tunewright_plugins.sandboxes.runtimes"]
    paths = runtimes.Runtime.paths
    monkeypatch.setattr(runtimes.Runtime, "paths", lambda self: [*paths(self), project.parent])
    monkeypatch.chdir(project)
    assert run(f"open({str(project.parent / 'library.txt')!r})").ok
    assert not run(f"open({str(project / 'answers.txt')!r})").ok


def test_there_is_no_network(run):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        source = f"import socket; socket.create_connection({listener.getsockname()}, 2)"
        assert not run(source).ok
        assert run(source, "unsafe").ok


def test_nothing_is_kept_between_programs(run, sandbox):
    assert run("open('note', 'w').write('x')", sandbox).ok
    assert run("import os; print(os.listdir())", sandbox).stdout == "[]\n"


def test_a_busy_program_is_stopped(run, sandbox):
    source = "import time\nwhile time.process_time() < 5: pass"
    assert run(source, sandbox, seconds=0.2).status == "timeout"


def test_a_waiting_program_is_stopped_later(run):
    assert run("import time; time.sleep(20)", seconds=0.1).status == "timeout"
    assert run("import time; time.sleep(0.6)", seconds=0.5).ok


def test_memory_is_limited(run, sandbox):
    source = "import time; block = b'x' * (160 << 20); time.sleep(0.3)"
    assert not run(source, sandbox, memory_mb=64).ok
    assert run(source, sandbox, memory_mb=256).ok


@linux
def test_memory_is_summed_over_processes(run, sandbox):
    source = "import os, time; os.fork(); os.fork(); block = b'x' * (40 << 20); time.sleep(10)"
    assert run(source, sandbox, memory_mb=100).status == "memory"


@linux
def test_the_kernel_refuses_processes_beyond_the_limit_even_to_root(run):
    source = """
import os, time
made = 0
try:
    for made in range(20):
        if not os.fork():
            time.sleep(5)
            os._exit(0)
except BlockingIOError:
    print(made)
"""
    assert 2 <= int(run(source, processes=5).stdout) < 5


def test_unsafe_stops_a_program_with_too_many_processes(run):
    source = "import os, time; os.fork(); os.fork(); os.fork(); time.sleep(10)"
    assert run(source, "unsafe", processes=3).status == "processes"


@pytest.mark.parametrize("stream", ["stdout", "stderr"])
def test_output_is_limited(run, sandbox, stream):
    result = run(f"import sys; sys.{stream}.write('x' * 2_000_000)", sandbox, output_bytes=1000)
    assert (result.status, getattr(result, stream)) == ("output", "x" * 1000)


@linux
def test_files_cannot_fill_memory(run):
    source = "for n in range(4): open(f'{}/{{n}}', 'wb').write(bytes(8 << 20))"
    assert "No space left" in run(source.format("/tmp")).stderr
    assert not any(run(source.format(folder)).ok for folder in ("", "/dev/shm"))


@linux
@pytest.mark.parametrize("ending", ["", "import time; time.sleep(20)"])
def test_no_process_is_left_behind(run, ending):
    sleeper = Sleeper()
    result = run(f"{sleeper.start}print('started', flush=True)\n{ending}", seconds=0.3)
    assert result.stdout == "started\n"
    assert not sleeper.alive()


@linux
@pytest.mark.needs(SANDBOX)
def test_cancelling_ends_the_program(context):
    sleeper = Sleeper()

    async def cancel():
        program = Program("python", f"{sleeper.start}import time; time.sleep(20)")
        running = asyncio.ensure_future(context.sandbox().run(program, Limits()))
        assert await asyncio.to_thread(eventually, sleeper.alive)
        running.cancel()
        await asyncio.wait([running])

    context.wait(cancel())
    assert eventually(lambda: not sleeper.alive())


@linux
@pytest.mark.needs(SANDBOX)
def test_programs_die_with_a_killed_caller(tmp_path):
    sleeper = Sleeper()
    program = Program("python", f"{sleeper.start}import time; time.sleep(20)")
    script = f"from tunewright import *; c = Context(); c.wait(c.sandbox().run({program!r}, Limits()))"
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen([sys.executable, "-c", script], env=environment) as caller:
        assert eventually(sleeper.alive)
        caller.kill()
    assert eventually(lambda: not sleeper.alive())


@linux
@pytest.mark.skipif(os.getuid() != 0, reason="the other tests already ran as an ordinary user")
@pytest.mark.needs(SANDBOX, "node")
def test_an_ordinary_user_gets_the_same_isolation(tmp_path):
    if any(not path.stat().st_mode & 1 for path in Path(shutil.which("node")).resolve().parents):
        pytest.skip("only root may run this Node")
    source = """
const { spawn } = require("child_process");
const started = Array.from({ length: 20 }, () => spawn("/bin/sleep", ["5"]).on("error", () => {}).pid);
console.log(process.getuid(), started.filter(Boolean).length);
process.exit();
"""
    script = f"""
import os
from tunewright import *
with Context() as context:
    sandbox = context.sandbox()
    context.wait(sandbox.run(Program("javascript", ""), Limits()))  # imports all that a run needs
    os.chdir("/")
    os.setgid(1234), os.setuid(1234)
    print(context.wait(sandbox.run(Program("javascript", {source!r}), Limits(processes=12))).stdout)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    user, started = map(int, done.stdout.split())
    assert user == 1234 and 0 < started < 12


def test_a_program_cannot_pass_for_an_outage(run):
    result = run("import sys; sys.exit('bwrap: Creating new namespace failed')")
    assert (result.status, result.exit_code) == ("exited", 1)


@linux
def test_a_broken_or_missing_bubblewrap_names_the_cause(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with Context() as context:
        with pytest.raises(InputError, match="apt install bubblewrap"):
            context.sandbox()
        (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'bwrap: no user namespaces' >&2; exit 1")
        (tmp_path / "bwrap").chmod(0o755)
        with pytest.raises(Ungraded, match="no user namespaces"):
            context.wait(context.sandbox().run(Program("python", ""), Limits()))


def test_an_unknown_language_is_not_the_programs_fault(run):
    with pytest.raises(Ungraded, match="not 'cobol'"):
        run("", language="cobol")


def test_the_macos_profile_denies_by_default_and_takes_paths_as_parameters():
    odd = Path('/a "b") (allow default')
    *parameters, _, profile = profile_arguments([odd], [odd / "home"], Path("/scratch"))
    assert parameters[1::2] == [f"SHOWN_0={odd}", f"HIDDEN_0={odd}/home", "SCRATCH=/scratch"]
    assert "(deny default)" in profile and profile.count("(") == profile.count(")")
    assert not any(word in profile for word in ("allow default", "network", "process-fork"))
    assert profile.index("SHOWN_0") < profile.index("HIDDEN_0")
