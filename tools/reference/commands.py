"""The page of commands and their flags."""

import inspect
from collections.abc import Sequence

import click

from tools.reference.page import Page, link, notes
from tunewright.host.registry import Entry


def commands_page(entries: Sequence[Entry]) -> Page:
    page = Page("commands.md")
    plugins = [entry.plugin for entry in entries if entry.kind == "command"]
    page.add(
        "# Commands, flags and files",
        "Every command also takes `--help`, and `--debug` to show tracebacks. "
        "[Concepts](../concepts.md#the-command-line) explains what the commands have in common.",
    )
    summaries = [[link(p.name), page.described(f"command {p.name}", p.summary)] for p in plugins]
    page.add_table(["Command", "What it does"], summaries)
    for plugin in plugins:
        _add_command(page, plugin.name, plugin.load())
    return page


def _add_command(page: Page, name: str, command: click.Command) -> None:
    context = click.Context(command)
    usage = " ".join(["tunewright", name, *command.collect_usage_pieces(context)])
    page.add(f"## {name}", f"`{usage}`", page.described(f"command {name}", inspect.getdoc(command)))
    flags = [flag for flag in command.params if isinstance(flag, click.Option) and not flag.hidden]
    page.add_table(["Flag", "Meaning"], [_flag_row(page, name, flag, context) for flag in flags])
    page.add(notes().get(f"command {name}", ""))


def _flag_row(page: Page, command: str, flag: click.Option, context: click.Context) -> list[str]:
    spelling = ", ".join(flag.opts + flag.secondary_opts)
    if not flag.is_flag:
        spelling += f" {flag.make_metavar(context).removesuffix(' RANGE')}"
    meaning = [page.described(f"flag {command} {flag.opts[-1]}", flag.help)]
    if flag.show_default:
        meaning.append(f"The default is `{flag.default}`.")
    if flag.envvar:
        meaning.append(f"It can also be set as `{flag.envvar}`.")
    if flag.multiple:
        meaning.append("It can be repeated.")
    if flag.required:
        meaning.append("It is required.")
    return [f"`{spelling}`", " ".join(meaning)]
