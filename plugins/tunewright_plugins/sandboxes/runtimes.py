"""The interpreters on this machine, and the least of the file system that each needs."""

import os
import shutil
import site
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from tunewright import Ungraded

# Of an installation's folder only these are shown, since the folder may be /usr or a home.
LIBRARY_FOLDERS = ("lib", "lib64", "libexec", "share/julia", "share/nodejs")
SCRATCH_AND_ONE_THREAD = {"HOME": "{scratch}", "OPENBLAS_NUM_THREADS": "1"}
INSTALL = {
    "node": "install Node.js (apt install nodejs, or brew install node)",
    "julia": "install Julia (micromamba install -c conda-forge julia, or juliaup)",
}


@dataclass(frozen=True)
class Runtime:
    executable: Path
    prefix: Path
    flags: Sequence[str]
    file_name: str
    environment: Mapping[str, str] = field(default_factory=dict)
    packages: Sequence[Path] = ()

    def paths(self) -> list[Path]:
        folders = (self.prefix / name for name in LIBRARY_FOLDERS)
        return [self.executable, *(folder for folder in [*folders, *self.packages] if folder.exists())]

    def command(self, source: Path, scratch: Path) -> list[str]:
        variables = [f"{name}={value.format(scratch=scratch)}" for name, value in self.environment.items()]
        return ["/usr/bin/env", "-i", *variables, str(self.executable), *self.flags, str(source)]


@cache
def find_runtime(language: str, packages: bool = False) -> Runtime:
    if language == "python":
        python, prefix = Path(sys.executable).resolve(), Path(sys.base_prefix).resolve()
        flags = ["-S", "-B", "-X", "utf8"]
        if not packages:
            return Runtime(python, prefix, ["-I", *flags], "main.py")
        folders = _package_folders()
        environment = {"PYTHONPATH": os.pathsep.join(map(str, folders))} | SCRATCH_AND_ONE_THREAD
        return Runtime(python, prefix, flags, "main.py", environment, folders)
    if language == "javascript":
        node = _real_executable("node", "-p", "process.execPath")
        return Runtime(node, node.parent.parent, ["--v8-pool-size=1"], "main.js")
    if language == "julia":
        julia = _real_executable("julia", "--startup-file=no", "-e", 'print(Sys.BINDIR, "/julia")')
        flags = ["--startup-file=no", "--history-file=no", "--color=no", "-O1"]
        return Runtime(julia, julia.parent.parent, flags, "main.jl", SCRATCH_AND_ONE_THREAD)
    raise Ungraded(f"the sandbox runs python, javascript and julia, not '{language}'")


def private_folders(shown: Sequence[Path]) -> list[Path]:
    """The user's own folders that lie within `shown`. Installed packages count: they hold tasks' answers."""
    folders = {Path.home().resolve(), Path.cwd().resolve(), *(set(_package_folders()) - set(shown))}
    inside = [f for f in folders if any(path in f.parents for path in shown) and f.is_dir()]
    return sorted(f for f in inside if not any(other in f.parents for other in inside))


def _package_folders() -> list[Path]:
    return [Path(folder).resolve() for folder in (*site.getsitepackages(), site.getusersitepackages())]


def _real_executable(name: str, *arguments: str) -> Path:
    """Ask the interpreter where it is: what PATH holds may be a version manager's shim."""
    found = shutil.which(name)
    if found is None:
        raise Ungraded(f"{name} is not on PATH; {INSTALL[name]}")
    try:
        answer = subprocess.run([found, *arguments], capture_output=True, text=True, timeout=120, check=True)
    except (OSError, subprocess.SubprocessError) as error:
        raise Ungraded(f"{found} does not run ({error}); {INSTALL[name]}") from error
    return Path(answer.stdout.strip()).resolve()
