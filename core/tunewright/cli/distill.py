"""The command `distill`."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click

from tunewright.base.settings import Settings
from tunewright.base.terminal import print_json
from tunewright.cli.flags import (
    json_flag,
    model_flags,
    option_flags,
    options_flag,
    read_prompt,
    run_folder_flag,
    skip_bad_rows_flag,
)
from tunewright.cli.tables import print_evaluation, print_line, print_table
from tunewright.distillation.teacher import dollars
from tunewright.evaluate.display import Table
from tunewright.host.registry import Registry
from tunewright.operations.distill import DistillOptions, distill


@click.command()
@click.argument("source", metavar="INPUTS")
@option_flags(DistillOptions, "--teacher PROVIDER:MODEL", "--teacher-url URL")
@click.option(
    "--system-prompt-file",
    "system_prompt",
    metavar="FILE",
    callback=read_prompt,
    help="The prompt to replace. The teacher gets it word for word.",
)
@option_flags(
    DistillOptions, "--response-format FILE", "--tools FILE", "--tool-choice NAME", "--prompt NUMBER"
)
@option_flags(DistillOptions, "--max-calls", "--max-error", "--price INPUT,OUTPUT", "--gold FILE")
@click.option("--from", "start", metavar="RUN", help=DistillOptions.model_fields["start"].description)
@run_folder_flag
@option_flags(Settings, "--student", "--seed", "--tracker NAME")
@model_flags
@skip_bad_rows_flag
@click.option("--resume", is_flag=True, expose_value=False, help="The same command goes on without it too.")
@options_flag
@json_flag
@click.pass_obj
def distill_command(registry: Registry, /, as_json: bool, **values: Any) -> None:
    """Teach a small model what a large one answers to INPUTS: a file of texts, a log or a record of serve."""
    result = distill(registry=registry, **values)
    if as_json:
        print_json(result)
        return
    evaluation = Path(result["evaluation"])
    print_evaluation(json.loads(evaluation.read_bytes()), evaluation.parent)
    print_line("")
    if gold := result.get("gold"):
        rows = [[n, f"{gold[f'{n}_error']:.1%}", f"{a:.1%} to {b:.1%}"] for n, (a, b) in gold["ci95"].items()]
        print_table(Table([f"On {gold['rows']:,} gold rows", "Wrong", "95% interval"], rows), (0,))
    _print_summary(result)


def _print_summary(result: Mapping[str, Any]) -> None:
    teacher, rows = result["teacher"] or "the teacher", result["rows"]
    print_line(
        f"After {result['teacher_calls']:,} calls, the {result['student']} {result['model']} agrees with "
        f"{teacher} on {result['agreement']:.1%} of {rows['test']:,} held-out rows."
    )
    if "spent" in result:
        requests = result["break_even_requests"]
        even = f", which pays that back after {requests:,} requests" if requests else ""
        saved = dollars(result["saved_per_1000"])
        print_line(
            f"That cost {dollars(result['spent'])}. Without audits, it saves {saved} in 1,000 requests{even}."
        )
    if result["threshold"] is None:
        print_line(f"There is no threshold, so it is not ready to serve. {result['problem']}", "bold yellow")
        print_line(f"A new run with --from {result['folder']} keeps the answers so far.")
        return
    print_line(
        f"The threshold {result['threshold']:.6g} accepts {result['coverage']:.1%} of them. With 95% "
        f"confidence, under {result['max_error'] * 100:g}% of accepted answers differ from the teacher's.",
        "bold green",
    )
    print_line(f"Serve it: {result['serve']}")
