import logging
from pathlib import Path
from typing import Any

import click

from tunewright.cli.flags import constraint_flag, model_flags, options_flag, system_prompt_flag
from tunewright.host.registry import Registry
from tunewright.operations.predict import predict_file

log = logging.getLogger(__name__)


@click.command()
@click.argument("adapter")
@click.argument("file")
@click.option(
    "--out", type=Path, metavar="FILE", help="A new .jsonl or .csv file. By default JSONL goes to stdout."
)
@click.option(
    "--format", type=click.Choice(["jsonl", "csv"]), help="The format, where --out does not tell it."
)
@click.option("--max-tokens", type=int, help="The longest reply, in tokens. Default 512.")
@model_flags
@system_prompt_flag
@constraint_flag
@options_flag
@click.pass_obj
def command(registry: Registry, /, adapter: str, file: str, **values: Any) -> None:
    """Answer every row of FILE (- reads stdin) with ADAPTER. With --out, run it again to resume."""
    summary = predict_file(adapter, file, registry=registry, **values)
    accepted = "" if summary["accepted"] is None else f", of which {summary['accepted']:,} are accepted"
    where = f" Written to {summary['out']}" if summary["out"] else ""
    log.info(f"Answered {summary['rows'] - summary['errors']:,} rows{accepted}.{where}")
