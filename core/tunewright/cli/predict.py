"""The commands that put an adapter to work: `generate`, `predict` and `calibrate`."""

import logging
import sys
from pathlib import Path
from typing import Any

import click

from tunewright.base.errors import RunError
from tunewright.base.terminal import print_json
from tunewright.chat.encoder import message_text
from tunewright.cli.flags import (
    constraint_flag,
    json_flag,
    judge_flags,
    model_flags,
    option_flags,
    options_flag,
    reward_flag,
    skip_bad_rows_flag,
    system_prompt_flag,
    thinking_flag,
)
from tunewright.cli.tables import print_line, print_table
from tunewright.evaluate.display import Table, calibration_sentence, coverage_table
from tunewright.host.registry import Registry
from tunewright.operations.calibrate import CalibrateOptions, calibrate_adapter
from tunewright.operations.generate import GenerateOptions, generate_replies
from tunewright.operations.predict import PredictOptions, predict_file
from tunewright.records.adapter import Calibration

log = logging.getLogger(__name__)


@click.command()
@click.argument("prompt", required=False)
@click.option(
    "--adapter",
    "adapters",
    multiple=True,
    metavar="[NAME=]ADAPTER",
    help="An adapter to try: a folder or a Hub id.",
)
@click.option(
    "--task",
    metavar="NAME",
    help="The task that poses the prompt. By default the one that the last adapter learned.",
)
@model_flags
@system_prompt_flag
@constraint_flag
@thinking_flag
@option_flags(GenerateOptions, "--raw", "--max-tokens", "--temperature")
@click.option("--seed", type=int, help="The seed for picking the test example and for sampling.")
@options_flag
@json_flag
@click.pass_obj
def generate_command(registry: Registry, /, prompt: str | None, as_json: bool, **values: Any) -> None:
    """Show how the base model and each adapter answer PROMPT (- reads stdin), or else a test example."""
    result = generate_replies(sys.stdin.read() if prompt == "-" else prompt, registry=registry, **values)
    if as_json:
        print_json(result)
        return
    for message in result["messages"]:
        print_line(f"{message['role']}:", "bold")
        print_line(f"{message_text(message)}\n")
    replies = result["replies"]
    texts = [message_text(reply["message"]) + " [cut off]" * reply["truncated"] for reply in replies]
    print_table(Table([reply["name"] for reply in replies], [texts]), range(len(replies)))
    if result["target"] is not None:
        print_line(f"Expected: {result['target']}")


@click.command()
@click.argument("adapter")
@click.argument("file")
@click.option(
    "--out", type=Path, metavar="FILE", help="A new .jsonl or .csv file. By default JSONL goes to stdout."
)
@option_flags(PredictOptions, "--format", "--max-tokens")
@model_flags
@system_prompt_flag
@constraint_flag
@options_flag
@click.pass_obj
def predict_command(registry: Registry, /, adapter: str, file: str, **values: Any) -> None:
    """Answer every row of FILE (- reads stdin) with ADAPTER. With --out, run it again to resume."""
    summary = predict_file(adapter, file, registry=registry, **values)
    accepted = "" if summary["accepted"] is None else f", of which {summary['accepted']:,} are accepted"
    where = f" Written to {summary['out']}" if summary["out"] else ""
    log.info(f"Answered {summary['rows'] - summary['errors']:,} rows{accepted}.{where}")


@click.command()
@click.argument("adapter")
@click.option(
    "--data", metavar="FILE", help="Labelled rows that are like the real ones. By default the test rows."
)
@option_flags(
    CalibrateOptions, "--max-error", "--out-of-scope FILE", "--tolerance", "--train-data FILE", "--max-tokens"
)
@model_flags
@reward_flag
@judge_flags
@skip_bad_rows_flag
@options_flag
@json_flag
@click.pass_obj
def calibrate_command(registry: Registry, /, adapter: str, as_json: bool, **values: Any) -> None:
    """Find the confidence above which ADAPTER's answers stay within an error bound, and store it."""
    result = calibrate_adapter(adapter, registry=registry, **values)
    if as_json:
        print_json(result)
    elif "curve" in result:
        print_table(coverage_table(result["curve"], result["threshold"]), ())
    if result["threshold"] is None:
        raise RunError(result["problem"])
    if not as_json:
        print_line(f"Report: {result['report']}")
        print_line(calibration_sentence(Calibration.model_validate(result)), "bold green")
