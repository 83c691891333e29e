"""The command line. Commands are plugins, imported only when they run."""

import logging
import os
import sys
import traceback
from collections.abc import Sequence
from importlib.metadata import version

import click

from tunewright.base.errors import DiskFull, TunewrightError, is_disk_full
from tunewright.base.terminal import printable, stderr
from tunewright.cli.launch import Launch, launch
from tunewright.host.registry import Registry

HELP = """Teach a small language model one job, and see whether it worked.

Start with `tunewright run quickstart`. Add --debug to any command to see tracebacks."""
GROUP_HELP = {"data": "Check, convert, generate and label data."}


class PluginGroup(click.Group):
    def __init__(self, registry: Registry, prefix: str = "", help: str = HELP) -> None:
        super().__init__(prefix.strip() or "tunewright", help=help)
        self.registry = registry
        self.prefix = prefix
        self.names = [n.removeprefix(prefix) for n in registry.names("command") if n.startswith(prefix)]

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted({name.split()[0] for name in self.names})

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.names and cmd_name in self.list_commands(ctx):
            return PluginGroup(self.registry, f"{self.prefix}{cmd_name} ", GROUP_HELP.get(cmd_name, ""))
        command: click.Command = self.registry.get("command", self.prefix + cmd_name).load()
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        summaries = {e.plugin.name: e.plugin.summary for e in self.registry.entries if e.kind == "command"}
        rows = [(n, summaries.get(self.prefix + n, GROUP_HELP.get(n, ""))) for n in self.list_commands(ctx)]
        with formatter.section("Commands"):
            formatter.write_dl(rows)


class StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        warning = record.levelno >= logging.WARNING
        text = ("Warning: " if warning else "") + printable(record.getMessage())
        stderr.print(text, style="yellow" if warning else None, soft_wrap=True)


def invoke(arguments: Sequence[str], registry: Registry | None = None) -> int:
    """Run one command line and return its exit code. Commands find the registry in click's `obj`."""
    logger, handler = logging.getLogger("tunewright"), StderrHandler()
    loggers = [
        logger,
        *(logging.getLogger(f"tunewright_{p}") for p in ("plugins", "tasks", "backends", "publish")),
    ]
    for each in loggers:
        each.addHandler(handler)
        each.setLevel(logging.INFO)
    try:
        try:
            return _dispatch([a for a in arguments if a != "--debug"], registry or Registry.discover())
        except Launch as asked:
            return launch(arguments, asked.processes)
    except (Exception, KeyboardInterrupt) as error:
        if "--debug" in arguments:
            traceback.print_exc()
        return _report(error)
    finally:
        for each in loggers:
            each.removeHandler(handler)


def _dispatch(arguments: list[str], registry: Registry) -> int:
    group = click.version_option(version("tunewright"))(PluginGroup(registry))
    code = group.main(
        arguments, "tunewright", standalone_mode=False, obj=registry, help_option_names=["-h", "--help"]
    )
    return code if isinstance(code, int) else 0


def _report(error: BaseException) -> int:
    if isinstance(error, click.ClickException):
        error.show()
        return error.exit_code
    if isinstance(error, KeyboardInterrupt | click.Abort):
        message, code = "Interrupted.", 130
    elif is_disk_full(error) and not isinstance(error, DiskFull):
        message, code = "Error: The disk is full. Make room, or write to another disk, and try again.", 1
    elif isinstance(error, TunewrightError):
        message, code = f"Error: {error}", error.exit_code
    else:
        message, code = f"Error: {type(error).__name__}: {error}. Add --debug to see where it happened.", 1
    stderr.print(printable(message), style="red", soft_wrap=True)
    return code


def main() -> None:
    # The libraries' own bars and notices would bury ours.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    code = invoke(sys.argv[1:])
    try:
        sys.stdout.flush()
    except OSError as error:
        code = code or _report(error)
        # Otherwise Python tries again as it exits, and reports the same failure in its own words.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    sys.exit(code)
