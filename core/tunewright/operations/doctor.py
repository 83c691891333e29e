"""What this machine and this installation can do, and what to install for the rest."""

import os
import platform
from collections import defaultdict
from importlib.metadata import PackageNotFoundError, metadata, requires, version
from typing import Any

import psutil
from packaging.requirements import Requirement

from tunewright.base.errors import TunewrightError, install_command
from tunewright.base.settings import Settings
from tunewright.host.context import Context, default_backend
from tunewright.host.registry import Registry
from tunewright.play.sandbox import Limits, Program, default_sandbox

BUNDLES = ("all", "dev")


def diagnose(registry: Registry | None = None) -> dict[str, Any]:
    """The hardware, each backend, the sandbox, each extra and any broken plugins. Loads no model."""
    registry = registry or Registry.discover()
    memory = psutil.virtual_memory()
    return {
        "version": version("tunewright"),
        "hardware": {
            "system": f"{platform.system()} {platform.machine()}",
            "python": platform.python_version(),
            "cores": os.cpu_count(),
            "memory": memory.total,
            "free_memory": memory.available,
        },
        "default_backend": default_backend(),
        "backends": [_backend(name, registry) for name in registry.names("backend")],
        "sandbox": _sandbox(registry),
        "extras": _extras(),
        "broken_plugins": registry.broken,
    }


def _backend(name: str, registry: Registry) -> dict[str, Any]:
    try:
        if not registry.get("backend", name).load().local:
            return {"name": name, "problem": None, "details": {}}
        with Context(Settings(backend=name), registry) as context:
            backend = context.backend()
            details = backend.describe() | {"default_model": backend.default_model()}
    except Exception as error:
        return {"name": name, "problem": error_cause(error), "details": {}}
    return {"name": name, "problem": None, "details": details}


def _sandbox(registry: Registry) -> dict[str, Any]:
    try:
        with Context(registry=registry) as context:
            result = context.wait(context.sandbox().run(Program("python", "pass"), Limits()))
        problem = None if result.ok else f"an empty Python program failed: {result.stderr or result.status}"
    except Exception as error:
        problem = error_cause(error)
    return {"name": default_sandbox(), "problem": problem}


def error_cause(error: Exception) -> str:
    return str(error) if isinstance(error, TunewrightError) else f"{type(error).__name__}: {error}"


def _extras() -> list[dict[str, Any]]:
    """The extras that install something on this platform."""
    needed = defaultdict(set)
    requirements = [Requirement(text) for text in requires("tunewright") or ()]
    for extra in set(metadata("tunewright").get_all("Provides-Extra") or ()) - set(BUNDLES):
        for each in requirements:
            if (
                each.marker
                and each.marker.evaluate({"extra": extra})
                and not each.marker.evaluate({"extra": ""})
            ):
                needed[extra].add(each.name)
    return [
        {"name": extra, "installed": all(map(_installed, needed[extra])), "install": install_command(extra)}
        for extra in sorted(needed)
    ]


def _installed(distribution: str) -> bool:
    try:
        return bool(version(distribution))
    except PackageNotFoundError:
        return False
