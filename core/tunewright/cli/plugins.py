"""The commands about the installation: `plugins`, `new-plugin` and `doctor`."""

import json
import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click
from jinja2 import Environment, PackageLoader, StrictUndefined

from tunewright.base.errors import InputError, RunError, install_command, suggest
from tunewright.base.files import write_atomic
from tunewright.base.terminal import print_json, printable
from tunewright.cli.flags import json_flag, model_flags, options_flag
from tunewright.cli.tables import print_line, print_table
from tunewright.evaluate.display import Table
from tunewright.host.registry import HOOKS, Entry, Registry
from tunewright.operations.doctor import check_model, diagnose

# What stands before an option's name after -o.
PREFIXES = {
    "task": "",
    "reward": "reward.{name}.",
    "tracker": "tracker.{name}.",
    "rival": "rival.{name}.",
    "stage": "",
}
NAME = re.compile(r"[a-z][a-z0-9]*([-_][a-z0-9]+)*")
OWN_PACKAGES = ("plugins", "tasks", "backends", "publish")


@click.command()
@click.argument("name", required=False)
@click.option("--kind", type=click.Choice(list(HOOKS)), help="Only plugins of this kind.")
@json_flag
@click.pass_obj
def plugins_command(registry: Registry, name: str | None, kind: str | None, as_json: bool) -> None:
    """List what is installed. With NAME, show that plugin's options."""
    entries = [entry for entry in registry.entries if kind in (None, entry.kind)]
    entries.sort(key=lambda entry: (list(HOOKS).index(entry.kind), entry.plugin.name))
    if name is None:
        found = [_describe(entry) for entry in entries]
    else:
        found = [_describe(e) | {"options": _options(registry, e)} for e in entries if e.plugin.name == name]
        if not found:
            raise InputError(f"Unknown plugin '{name}'. {suggest(name, {e.plugin.name for e in entries})}")
    if as_json:
        print_json(found)
    elif name is None:
        _print_list([plugin for plugin in found if kind or not _is_own_command(plugin)])
    else:
        for plugin in found:
            _print_options(plugin)


def _describe(entry: Entry) -> dict[str, Any]:
    plugin = entry.plugin
    where = {"kind": entry.kind, "name": plugin.name, "distribution": entry.distribution}
    return where | {"summary": plugin.summary, "missing": plugin.missing()}


def _is_own_command(plugin: dict[str, Any]) -> bool:
    """Whether this is a built-in command, which --help lists already."""
    return (plugin["kind"], plugin["distribution"]) == ("command", "tunewright")


def _options(registry: Registry, entry: Entry) -> list[dict[str, Any]]:
    if entry.plugin.missing() and isinstance(entry.plugin.options, str):
        try:
            entry.plugin.options_model()
        except ImportError:
            registry.get(entry.kind, entry.plugin.name)  # names what to install
    prefix = PREFIXES.get(entry.kind, f"{entry.kind}.").format(name=entry.plugin.name)
    return [
        {
            "name": prefix + (field.alias or name),
            "required": field.is_required(),
            "default": None
            if field.is_required()
            else json.loads(json.dumps(field.get_default(call_default_factory=True), default=str)),
            "help": " ".join((field.description or "").split()),
        }
        for name, field in entry.plugin.options_model().model_fields.items()
        if not field.exclude
    ]


def _print_list(plugins: list[dict[str, Any]]) -> None:
    def notes(plugin: dict[str, Any]) -> str:
        source = f" From {plugin['distribution']}." * (plugin["distribution"] != "tunewright")
        return f"{plugin['summary']}{source}" + f" Needs {', '.join(plugin['missing'])}." * bool(
            plugin["missing"]
        )

    print_table(
        Table(["Kind", "Name", "What it does"], [[p["kind"], p["name"], notes(p)] for p in plugins]), range(3)
    )
    print_line("`tunewright plugins NAME` shows a plugin's options.")


def _print_options(plugin: dict[str, Any]) -> None:
    print_line(f"{plugin['name']} ({plugin['kind']}, from {plugin['distribution']})", "bold")
    print_line(plugin["summary"])
    rows = [
        [option["name"], "required" if option["required"] else _as_typed(option["default"]), option["help"]]
        for option in plugin["options"]
    ]
    if rows:
        print_table(Table(["Option", "Default", "Meaning"], rows), range(3))


def _as_typed(value: Any) -> str:
    return "" if value is None else value if isinstance(value, str) else json.dumps(value)


@click.command()
@click.argument("name")
@click.option("--out", type=Path, metavar="DIR", help="The folder to create. By default tunewright-NAME.")
@json_flag
@click.pass_obj
def new_plugin_command(registry: Registry, name: str, out: Path | None, as_json: bool) -> None:
    """Create a plugin package with a working task and reward, both called NAME, and their tests."""
    if not NAME.fullmatch(name):
        raise InputError(f"'{name}' cannot name a package. Use lower-case words and hyphens, as in my-task.")
    stem = name.replace("_", "-").removeprefix("tunewright-")
    if stem in OWN_PACKAGES or name in (*registry.names("task"), *registry.names("reward")):
        raise InputError(f"The name '{name}' is taken by an installed plugin. Pick another.")
    distribution = f"tunewright-{stem}"
    module, root = distribution.replace("-", "_"), (out or Path(distribution)).expanduser()
    files = {
        "pyproject.toml": root / "pyproject.toml",
        "README.md": root / "README.md",
        "plugin.py": root / "src" / module / "__init__.py",
        "test.py": root / "tests" / f"test_{module}.py",
    }
    for path in (root, *files.values()):
        if path.is_file():
            raise InputError(f"{path} exists, and is never overwritten. Pick another --out.")
    loader = PackageLoader("tunewright.cli", "scaffold")
    templates = Environment(loader=loader, undefined=StrictUndefined, keep_trailing_newline=True)
    for template, path in files.items():
        values = {"name": name, "distribution": distribution, "module": module}
        write_atomic(path, templates.get_template(f"{template}.jinja").render(values))
    if as_json:
        print_json({"task": name, "distribution": distribution, "files": list(map(str, files.values()))})
        return
    where = shlex.quote(str(root.absolute()))
    steps = [
        f"pip install -e {where}",
        f"pytest {where}",
        f"tunewright train --task {name} --out runs/{name}",
    ]
    click.echo(printable("\n  ".join([f"The task is in {files['plugin.py']}. Next:", *steps])))


@click.command()
@model_flags
@options_flag
@json_flag
@click.pass_obj
def doctor_command(registry: Registry, /, as_json: bool, model: str | None, **values: Any) -> None:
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
    print_line(f"{machine['cores']} cores, {memory}")
    print_line(f"Supported platforms: {found['platform']['supported']}\n")
    rows = [["platform", _state(found["platform"])]]
    rows += [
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
