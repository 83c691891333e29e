import shlex
from pathlib import Path
from typing import Any

import click

from tunewright.base.files import check_new, write_atomic
from tunewright.cli.flags import file_flags, model_flags
from tunewright.cli.tables import print_line
from tunewright.host.registry import Registry
from tunewright.operations.inspection.draft import draft_recipe


@click.command()
@click.argument("source", metavar="FILE")
@click.option(
    "--out",
    type=Path,
    default="recipe.toml",
    show_default=True,
    help="The file to write, or - to print the recipe.",
)
@model_flags
@file_flags
@click.pass_obj
def command(registry: Registry, /, out: Path, **values: Any) -> None:
    """Write a commented recipe that fits FILE and this machine."""
    check_new(out)
    text = draft_recipe(folder=out.parent, registry=registry, **values)
    if str(out) == "-":
        click.echo(text, nl=False)
        return
    write_atomic(out, text)
    print_line(f"Wrote {out}. Look it over, then: tunewright run {shlex.quote(str(out))}")
