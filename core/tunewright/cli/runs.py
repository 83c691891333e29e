"""The commands that make and list runs: `run`, `train`, `init`, `optimize-prompt` and `runs`."""

import shlex
from pathlib import Path
from typing import Any

import click

from tunewright.base.files import check_new, write_atomic
from tunewright.base.options import parse_assignments
from tunewright.base.settings import Settings
from tunewright.base.terminal import print_json
from tunewright.base.text import as_text
from tunewright.cli.flags import (
    file_flags,
    json_flag,
    model_flags,
    option_flags,
    resume_flag,
    run_folder_flag,
    settings_flags,
    skip_bad_rows_flag,
)
from tunewright.cli.launch import processes_flag
from tunewright.cli.tables import print_line, print_run, print_table
from tunewright.evaluate.display import NONE, Table, number
from tunewright.host.registry import Registry
from tunewright.operations.draft import draft_recipe
from tunewright.operations.run_list import list_runs
from tunewright.operations.runs import optimize_prompt, run_recipe, train_adapter
from tunewright.prompts.search import PromptOptions
from tunewright.prompts.stage import HISTORY_FILE, PROMPT_FILE
from tunewright.train.options import GrpoOptions, SftOptions, TrainOptions

LONGEST_VALUE = 40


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
def run_command(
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


@click.command()
@settings_flags
@option_flags(Settings, "--student")
@option_flags(SftOptions, "--unlabelled FILE")
@click.option(
    "--method", metavar="NAME", help="The training method: sft (the default), grpo, dpo or one from a plugin."
)
@run_folder_flag
@click.option(
    "--from", "start", metavar="ADAPTER", help="Start from this adapter, with its model, task and data."
)
@option_flags(TrainOptions, "--steps", "--epochs", "--limit")
@click.option(
    "--batch-size", type=int, help="The number of examples in a step. Default 8, or 16 for a long SFT run."
)
@click.option("--lr", type=float, help="The peak learning rate.")
@click.option("--rank", type=int, help="The LoRA rank. Default 16, or 32 for a long SFT run.")
@option_flags(GrpoOptions, "--group-size", "--temperature")
@option_flags(TrainOptions, "--max-tokens", "--checkpoint-every STEPS", "--validate-every STEPS")
@option_flags(Settings, "--tracker NAME")
@resume_flag
@processes_flag
@json_flag
@click.pass_obj
def train_command(registry: Registry, /, as_json: bool, **values: Any) -> None:
    """Train one LoRA adapter. A part of --data is held out, and `eval --adapter DIR` uses it."""
    print_run(train_adapter(registry=registry, **values), as_json)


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
def init_command(registry: Registry, /, out: Path, **values: Any) -> None:
    """Write a commented recipe that fits FILE and this machine."""
    check_new(out)
    text = draft_recipe(folder=out.parent, registry=registry, **values)
    if str(out) == "-":
        click.echo(text, nl=False)
        return
    write_atomic(out, text)
    print_line(f"Wrote {out}. Look it over, then: tunewright run {shlex.quote(str(out))}")


@click.command()
@settings_flags
@run_folder_flag
@option_flags(PromptOptions, "--budget", "--rounds", "--validation-limit", "--batch-size")
@click.option("--limit", type=int, help="Test the winner on a seeded sample of this many examples.")
@option_flags(PromptOptions, "--temperature", "--max-tokens")
@resume_flag
@json_flag
@click.pass_obj
def optimize_prompt_command(registry: Registry, /, as_json: bool, **values: Any) -> None:
    """Have --judge rewrite the system prompt, and test the best rewrite on held-out examples."""
    result = optimize_prompt(registry=registry, **values)
    if not as_json:
        found = result.record["stages"][0]["system_prompt"]
        print_line(f"Prompt: {result.folder / PROMPT_FILE}" if found else "No rewrite beat the original.")
        print_line(f"History: {result.folder / HISTORY_FILE}")
    print_run(result, as_json)


@click.command()
@click.argument("folder", default="runs")
@json_flag
def runs_command(folder: str, as_json: bool) -> None:
    """List the runs in FOLDER (default runs), with their state, data, conclusion and differing settings."""
    runs = list_runs(folder)
    if as_json:
        print_json(runs)
    elif runs:
        header = ["Run", "Stages", "Data", "Conclusion", "Differs in", "State"]
        print_table(Table(header, list(map(_run_row, runs))), range(len(header)))
    else:
        print_line(f"{folder} holds no run.")


def _run_row(run: dict[str, Any]) -> list[str]:
    data = "\n".join(Path(file).name for file in run["data"]) or run["task"] or NONE
    found, said = run["conclusion"], NONE
    if found and found["rival"]:
        said = f"{found['verdict']}: {number(found['delta'], signed=True)} against {found['rival']}"
    settings = "\n".join(f"{key}={_short(value)}" for key, value in run["settings"].items())
    return [run["name"], ", ".join(run["stages"]) or NONE, data, said, settings or NONE, run["state"]]


def _short(value: Any) -> str:
    text = " ".join(as_text(value).split())
    return (
        text if len(text) <= LONGEST_VALUE else f"{text[: LONGEST_VALUE // 2]}…{text[-LONGEST_VALUE // 2 :]}"
    )
