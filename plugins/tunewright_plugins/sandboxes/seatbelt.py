"""Isolation on macOS: a profile for sandbox-exec that denies all but what an interpreter needs."""

import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from tunewright import Context, InputError
from tunewright_plugins.sandboxes.local import Launch, LocalOptions, LocalSandbox
from tunewright_plugins.sandboxes.runtimes import private_folders

SYSTEM = (
    *("/bin", "/usr/bin", "/usr/lib", "/usr/share", "/System/Library", "/System/Volumes/Preboot/Cryptexes"),
    *("/private/var/db/dyld", "/private/var/db/timezone", "/private/var/select"),
    # Homebrew's interpreters load their libraries from other packages.
    *("/opt/homebrew/Cellar", "/opt/homebrew/opt", "/opt/homebrew/etc/openssl@3"),
    *("/usr/local/Cellar", "/usr/local/opt", "/usr/local/etc/openssl@3"),
)
FRAMEWORK_PARTS = ("Python", "Resources")  # what a framework build of Python keeps beside bin and lib

# A later rule overrides an earlier one. With no rule for process-fork, a program stays one process.
PROFILE = """(version 1)
(deny default)
(allow process-exec file-read-metadata)
(allow signal process-info-pidinfo (target self))
(allow sysctl-read (sysctl-name-prefix "hw.") (sysctl-name-prefix "machdep.") (sysctl-name-prefix "kern.os")
  (sysctl-name "kern.hostname" "kern.version" "kern.usrstack64" "kern.maxfilesperproc" "kern.argmax"))
(allow file-read* (literal "/" "/dev/random" "/dev/urandom" "/dev/zero"))
(allow file-read* file-map-executable {shown})
{denials}
(allow file-read* file-write* (literal "/dev/null") (subpath (param "SCRATCH")))
"""


class SandboxExec(LocalSandbox):
    def __init__(self, options: LocalOptions, context: Context) -> None:
        super().__init__(options, context)
        program = shutil.which("sandbox-exec")
        if program is None:
            raise InputError("The sandbox 'sandbox-exec' exists only on macOS. On Linux, use 'bubblewrap'.")
        self.program = program

    def start(self, launch: Launch) -> subprocess.Popen[bytes]:
        runtime = launch.runtime
        framework = (runtime.prefix / part for part in FRAMEWORK_PARTS if ".framework" in str(runtime.prefix))
        shown = [*map(Path, SYSTEM), *runtime.paths(), *framework, launch.source, launch.stdin]
        arguments = profile_arguments(shown, private_folders(shown), launch.scratch)
        return launch.spawn([self.program, *arguments, *launch.command(launch.source, launch.scratch)])


def profile_arguments(shown: Sequence[Path], hidden: Sequence[Path], scratch: Path) -> list[str]:
    """Return the arguments for sandbox-exec.

    Paths go in as parameters, so that no character in one can change the profile.
    """
    readable = {f"SHOWN_{index}": path for index, path in enumerate(shown)}
    denied = {f"HIDDEN_{index}": path for index, path in enumerate(hidden)}
    profile = PROFILE.format(
        shown=" ".join(f'(subpath (param "{name}"))' for name in readable),
        denials="\n".join(f'(deny file-read-data (subpath (param "{name}")))' for name in denied),
    )
    parameters = readable | denied | {"SCRATCH": scratch}
    return [*(part for name, path in parameters.items() for part in ("-D", f"{name}={path}")), "-p", profile]
