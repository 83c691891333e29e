"""The page of settings, and of every built-in plugin's options."""

import json
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from tools.reference.page import Page, link, notes
from tunewright import Options, Settings
from tunewright.cli.plugins import PREFIXES
from tunewright.host.registry import HOOKS, Entry

INTRODUCTION = """\
Give an option on the command line as `-o KEY=VALUE`, or in a recipe's `[options]` table. The options of a
stage are keys of its `[[stages]]` table, and those of a training stage can also be given as
`-o train.KEY=VALUE`. Where no default is shown, the option is unset or its description says what happens.
`tunewright plugins NAME` prints the same tables, also for plugins from other packages."""


def options_page(entries: Sequence[Entry]) -> Page:
    page = Page("options.md")
    kinds = {kind: [e.plugin for e in entries if e.kind == kind] for kind in HOOKS if kind != "command"}
    page.add("# Settings and options", INTRODUCTION)
    index = [[kind, ", ".join(link(f"{kind} {p.name}") for p in plugins)] for kind, plugins in kinds.items()]
    page.add_table(
        ["Kind", "Built-in plugins"], [[kind, row.replace(f"`{kind} ", "`")] for kind, row in index]
    )
    page.add("## Settings", "These are the top-level keys of a recipe, and keywords of the Python functions.")
    _add_options(page, Settings, "")
    for kind, plugins in kinds.items():
        for plugin in plugins:
            needs = f" It needs the `{plugin.extra}` extra." if plugin.extra else ""
            summary = page.described(f"{kind} {plugin.name}", plugin.summary)
            page.add(f"## {kind.capitalize()} {plugin.name}", summary + needs)
            _add_options(
                page, plugin.options_model(), PREFIXES.get(kind, f"{kind}.").format(name=plugin.name)
            )
            page.add(notes().get(f"{kind} {plugin.name}", ""))
    return page


def _add_options(page: Page, model: type[Options], prefix: str) -> None:
    rows = []
    for name, field in model.model_fields.items():
        if field.exclude:
            continue
        meaning = page.described(f"option {model.__module__}.{model.__name__}.{name}", field.description)
        if choices := _choices(field.annotation):
            meaning += f" Values: {', '.join(f'`{choice}`' for choice in choices)}."
        rows.append([f"`{prefix}{field.alias or name}`", _default(field), meaning])
    page.add_table(["Key", "Default", "Meaning"], rows)


def _choices(annotation: Any) -> list[Any]:
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for part in get_args(annotation) for choice in _choices(part)]


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    # A default that depends on the machine must come from a factory, which is never called here.
    if field.default_factory is not None or field.default in (None, "", [], (), {}):
        return ""
    return f"`{field.default if isinstance(field.default, str | PurePath) else json.dumps(field.default)}`"
