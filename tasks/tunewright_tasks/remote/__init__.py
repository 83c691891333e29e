"""Tasks that are played on an OpenEnv server, and a server for our own tasks."""

from pathlib import Path
from typing import Any

from tunewright import Plugin, hookimpl

NEEDS: dict[str, Any] = {"requires": ("openenv",), "extra": "openenv"}


@hookimpl
def register_tasks() -> list[Plugin]:
    return [
        Plugin(
            "openenv",
            f"{__name__}.environment:OpenEnvTask",
            f"{__name__}.options:OpenEnvOptions",
            "Play any OpenEnv server.",
            **NEEDS,
        ),
        Plugin(
            "harbor",
            f"{__name__}.harbor:HarborTask",
            f"{__name__}.options:HarborOptions",
            "Evaluate served models as coding agents, on an OpenEnv Harbor server.",
            **NEEDS,
        ),
    ]


@hookimpl
def register_recipes() -> list[Plugin]:
    summary = "Train and evaluate on a running SalesPath server, by difficulty."
    return [Plugin("salespath", Path(__file__).with_name("salespath.toml"), summary=summary, **NEEDS)]


@hookimpl
def register_commands() -> list[Plugin]:
    summary = "Serve a task, such as sales, as an OpenEnv environment."
    return [Plugin("serve-env", f"{__name__}.command:command", summary=summary, **NEEDS)]
