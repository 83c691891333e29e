"""Isolation on Linux: new namespaces that hold only an interpreter, the program and a small /tmp."""

import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

from tunewright import Context, InputError
from tunewright_plugins.sandboxes.local import SCRATCH_BYTES, Launch, LocalOptions, LocalSandbox
from tunewright_plugins.sandboxes.runtimes import private_folders

NOBODY = 65534
SCRATCH = Path("/tmp")
# Not all of /usr: containers often keep the project in /usr/src.
SYSTEM = ("/usr/bin", "/usr/lib", "/usr/lib64", "/bin", "/lib", "/lib64", "/etc/ld.so.cache")
# bwrap does not wait for its own init, but does for this one, which ends only after all other processes.
INIT = ("/bin/sh", "-c", '"$@"; exit $?', "init")


class Bubblewrap(LocalSandbox):
    def __init__(self, options: LocalOptions, context: Context) -> None:
        super().__init__(options, context)
        bwrap = shutil.which("bwrap")
        if bwrap is None:
            raise InputError(
                "The sandbox 'bubblewrap' needs the program bwrap. Install it: sudo apt install bubblewrap. "
                "To run the model's code without isolation, choose the sandbox named 'unsafe'."
            )
        self.bwrap = bwrap

    def start(self, launch: Launch) -> subprocess.Popen[bytes]:
        source = Path("/program") / launch.source.name
        outside = [self.bwrap, "--unshare-all", "--unshare-user", "--die-with-parent", "--cap-drop", "ALL"]
        outside += ["--as-pid-1", "--hostname", "sandbox", *_mounts(launch, source)]
        # Set inside the new user namespace, where it counts this program's processes and no others.
        inside = ["/usr/bin/prlimit", f"--nproc={launch.limits.processes}", *launch.command(source, SCRATCH)]
        if os.getuid() == 0:
            return _start_as_nobody(launch, outside, inside)
        return launch.spawn([*outside, "--disable-userns", *INIT, *inside])


def _mounts(launch: Launch, source: Path) -> list[str]:
    mounts = ["--proc", "/proc", "--dev", "/dev"]
    mounts += ["--perms", "1777", "--size", str(SCRATCH_BYTES), "--tmpfs", str(SCRATCH)]
    shown: list[Path] = []
    for path in [*map(Path, SYSTEM), *launch.runtime.paths()]:
        if not path.exists() or any(path.is_relative_to(other) for other in shown):
            continue
        shown.append(path)
        if path.parent == Path("/") and path.is_symlink():
            mounts += ["--symlink", str(path.readlink()), str(path)]
        else:
            mounts += _bind(path, path)
    hidden = private_folders([*shown, *launch.runtime.packages])
    for folder in hidden:
        mounts += ["--tmpfs", str(folder)]
    mounts += _bind(launch.source, source)
    # These live in memory, so a program must not be able to fill them.
    for folder in [*hidden, Path("/dev"), Path("/")]:
        mounts += ["--remount-ro", str(folder)]
    return [*mounts, "--chdir", str(SCRATCH)]


def _bind(path: Path, target: Path) -> list[str]:
    """Return the arguments that mount a path in the sandbox.

    Left to itself, bwrap makes the target's parents for their owner alone.
    """
    return ["--dir", str(target.parent), "--ro-bind", str(path), str(target)]


def _start_as_nobody(launch: Launch, outside: list[str], inside: list[str]) -> subprocess.Popen[bytes]:
    """Start the sandbox so that the program runs as the user `nobody`.

    The kernel exempts root from the process limit, under whatever name a namespace gives it.

    So the program runs as another user. The mounts are still made by root, whose home may hold the
    interpreter. That takes a namespace with both users in it, which bwrap leaves to its caller to map.
    """
    (info_read, info_write), (block_read, block_write) = os.pipe(), os.pipe()
    handshake = ["--info-fd", str(info_write), "--userns-block-fd", str(block_read)]
    capabilities = ["--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"]
    drop = ["/usr/bin/setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups", "--inh-caps=-all"]
    with os.fdopen(info_read, "rb") as info, os.fdopen(block_write, "wb"):  # closing it lets bwrap go on
        try:
            command = [*outside, *handshake, *capabilities, *INIT, *drop, *inside]
            process = launch.spawn(command, [info_write, block_read])
        finally:
            os.close(info_write)
            os.close(block_read)
        try:
            report = b""
            while b"}" not in report and (line := info.readline()):
                report += line
            if report:  # otherwise bwrap has failed, and says why on stderr
                child = Path("/proc", str(json.loads(report)["child-pid"]))
                for name, own in (("uid_map", 0), ("gid_map", os.getgid())):
                    (child / name).write_text(f"{own} {own} 1\n{NOBODY} {NOBODY} 1\n")
        except BaseException:
            with process:
                os.killpg(process.pid, signal.SIGKILL)
            raise
    return process
