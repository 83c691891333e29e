from pathlib import Path
from typing import Any

import click

from tunewright.cli.flags import json_flag, resume_flag, settings_flags
from tunewright.cli.tables import print_line, print_run
from tunewright.host.registry import Registry
from tunewright.operations.runs import optimize_prompt
from tunewright.prompts.stage import HISTORY_FILE, PROMPT_FILE


@click.command()
@settings_flags
@click.option(
    "--out",
    type=Path,
    required=True,
    metavar="DIR",
    help="The folder for the prompt, its history and the report.",
)
@click.option("--budget", type=int, help="The most episodes that the search may play. Default 600.")
@click.option("--rounds", type=int, help="The most rewrites to ask for. Default 20.")
@click.option("--validation-limit", type=int, help="Examples that prompts are compared on. Default 50.")
@click.option("--batch-size", type=int, help="Training examples that each rewrite is made from. Default 8.")
@click.option("--limit", type=int, help="Test the winner on a seeded sample of this many examples.")
@click.option("--temperature", type=float, help="The temperature at which the model replies. Default 0.")
@click.option("--max-tokens", type=int, help="The longest reply of the model.")
@resume_flag
@json_flag
@click.pass_obj
def command(registry: Registry, /, as_json: bool, **values: Any) -> None:
    """Have --judge rewrite the system prompt, and test the best rewrite on held-out examples."""
    result = optimize_prompt(registry=registry, **values)
    if not as_json:
        found = result.record["stages"][0]["system_prompt"]
        print_line(f"Prompt: {result.folder / PROMPT_FILE}" if found else "No rewrite beat the original.")
        print_line(f"History: {result.folder / HISTORY_FILE}")
    print_run(result, as_json)
