from collections.abc import Mapping
from typing import Any

import click

from tunewright.base.errors import RunError, install_command
from tunewright.base.terminal import print_json
from tunewright.cli.flags import json_flag, model_flags, options_flag
from tunewright.cli.tables import print_line, print_table
from tunewright.evaluate.display import Table
from tunewright.host.registry import Registry
from tunewright.operations.doctor import diagnose
from tunewright.operations.model_check import check_model


@click.command()
@model_flags
@options_flag
@json_flag
@click.pass_obj
def command(registry: Registry, /, as_json: bool, model: str | None, **values: Any) -> None:
    """Check the hardware, the backends, the sandbox and the extras. With --model, try that model too."""
    # The model comes first, so that the peak of memory is its own.
    checks = check_model(model, registry=registry, **values) if model else []
    found = diagnose(registry) | ({"model": model, "model_checks": checks} if model else {})
    if as_json:
        print_json(found)
    else:
        _print_machine(found)
        if checks:
            rows = [[each["check"], "ok" if each["passed"] else "FAILED", each["detail"]] for each in checks]
            print_line(f"\n{model}", "bold")
            print_table(Table(["Check", "State", "Detail"], rows), range(3))
    if failed := [each["check"] for each in checks if not each["passed"]]:
        raise RunError(f"{model} failed: {', '.join(failed)}. Put this output in your bug report.")


def _print_machine(found: Mapping[str, Any]) -> None:
    machine = found["hardware"]
    print_line(f"Tunewright {found['version']} on Python {machine['python']}, {machine['system']}", "bold")
    memory = f"{machine['free_memory'] / 1e9:.1f} of {machine['memory'] / 1e9:.1f} GB free"
    print_line(f"{machine['cores']} cores, {memory}\n")
    rows = [
        [f"backend {each['name']}" + " (default)" * (each["name"] == found["default_backend"]), _state(each)]
        for each in found["backends"]
    ]
    rows.append([f"sandbox {found['sandbox']['name']}", _state(found["sandbox"])])
    rows += [[f"plugin {name}", f"broken: {cause}"] for name, cause in found["broken_plugins"].items()]
    print_table(Table(["Part", "State"], rows), range(2))
    for label, installed in (("Extras installed", True), ("Extras not installed", False)):
        if names := [extra["name"] for extra in found["extras"] if extra["installed"] == installed]:
            print_line(f"{label}: {', '.join(names)}")
    if not all(extra["installed"] for extra in found["extras"]):
        print_line(f"To add one: {install_command('NAME')}. The extra `all` adds every one.")


def _state(part: Mapping[str, Any]) -> str:
    details = {key: value for key, value in part.get("details", {}).items() if value and key != "free_memory"}
    facts = [f"{key.replace('_', ' ')} {value}" for key, value in details.items()]
    return str(part["problem"] or ", ".join(["ready", *facts]))
