from pathlib import Path

import click

from tunewright.base.options import parse_assignments
from tunewright.base.settings import Settings
from tunewright.cli.flags import json_flag, model_flags, resume_flag, skip_bad_rows_flag
from tunewright.cli.launch import processes_flag
from tunewright.cli.tables import print_run
from tunewright.host.registry import Registry
from tunewright.operations.runs import run_recipe


@click.command()
@click.argument("recipe")
@click.option("--out", type=Path, metavar="DIR", help="The run folder. By default a new one under runs/.")
@click.option(
    "--set",
    "overrides",
    multiple=True,
    metavar="KEY=VALUE",
    help="Override a setting (KEY), a stage's option (STAGE.KEY) or another option (options.KEY).",
)
@click.option("--skip", multiple=True, metavar="STAGE", help="Leave a stage out.")
@model_flags
@skip_bad_rows_flag
@resume_flag
@processes_flag
@json_flag
@click.pass_obj
def command(
    registry: Registry,
    recipe: str,
    out: Path | None,
    overrides: tuple[str, ...],
    skip: tuple[str, ...],
    model: str | None,
    backend: str | None,
    skip_bad_rows: bool | None,
    resume: bool,
    as_json: bool,
) -> None:
    """Run RECIPE: a TOML file, a built-in name such as quickstart, or a run folder."""
    changes = parse_assignments(overrides) | ({"skip_bad_rows": "true"} if skip_bad_rows else {})
    if model:
        changes["model"] = Settings().locate(model)  # a flag's path starts here, not in the recipe's folder
    if backend:
        changes["backend"] = backend
    result = run_recipe(recipe, out, overrides=changes, skip=skip, resume=resume, registry=registry)
    print_run(result, as_json)
