import json
from typing import Any

import click

from tunewright.base.errors import InputError, suggest
from tunewright.base.terminal import print_json
from tunewright.cli.flags import json_flag
from tunewright.cli.tables import print_line, print_table
from tunewright.evaluate.display import Table
from tunewright.host.registry import HOOKS, Entry, Registry

# What stands before an option's name after -o.
PREFIXES = {
    "task": "",
    "reward": "reward.{name}.",
    "tracker": "tracker.{name}.",
    "rival": "rival.{name}.",
    "stage": "",
}


@click.command()
@click.argument("name", required=False)
@click.option("--kind", type=click.Choice(list(HOOKS)), help="Only plugins of this kind.")
@json_flag
@click.pass_obj
def command(registry: Registry, name: str | None, kind: str | None, as_json: bool) -> None:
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
