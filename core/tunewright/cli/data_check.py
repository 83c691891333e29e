from collections.abc import Mapping
from typing import Any

import click
from rich.text import Text

from tunewright.base.errors import InputError
from tunewright.base.terminal import print_json, printable, stdout
from tunewright.cli.flags import file_flags, json_flag
from tunewright.cli.tables import print_line
from tunewright.data.examples import describe_reading
from tunewright.host.registry import Registry
from tunewright.operations.inspection.check import check_data

SHOWN_PROBLEMS = 10
SHOWN_LABELS = 8


@click.command()
@click.argument("source", metavar="FILE")
@click.option("--against", metavar="OTHER", help="Count the prompts that the two files share.")
@click.option("--model", metavar="ID", help="Also count this model's tokens, and show what is trained on.")
@click.option("--max-tokens", type=click.IntRange(1), help="The longest row. By default the model's context.")
@file_flags
@json_flag
@click.pass_obj
def command(registry: Registry, /, as_json: bool, **values: Any) -> None:
    """Look for faults in FILE. Bad rows give the exit code 2; duplicates and overlap are warnings."""
    if values["max_tokens"] and not values["model"]:
        raise click.UsageError("--max-tokens needs --model, whose tokens are counted.")
    report = check_data(registry=registry, **values)
    if as_json:
        print_json(report)
    else:
        _print_report(report)
    if not report["usable"]:
        raise InputError(
            f"{values['source']} has no row to use. {(_faults(report) or report['warnings'])[0]}"
        )
    if report["bad_rows"] and not values["skip_bad_rows"]:
        raise InputError(
            f"Bad rows: {report['bad_rows']:,} of {report['rows']:,}. Fix them, or add --skip-bad-rows."
            + (f" The first: {_faults(report)[0]}" if as_json else "")
        )


def _faults(report: Mapping[str, Any]) -> list[str]:
    return [problem["message"] for problem in report["problems"]]


def _print_report(report: Mapping[str, Any]) -> None:
    task = "" if report["task"] == "dataset" else f" (use it with --task {report['task']})"
    facts = {
        "Format": f"{report['format']}{task}",
        "Rows": f"{report['rows']:,}, of which {report['usable']:,} can be used",
        "Duplicates": f"{report['duplicates']:,}",
    }
    if report["labels"]:
        facts["Labels"] = _balance(report["labels"])
    if "overlap" in report:
        facts["Overlap"] = "{overlap:,} of the {overlap_of:,} rows of {overlap_in}".format(**report)
    if tokens := report.get("tokens"):
        sampled = f", in a sample of {tokens['rows']:,} rows" if tokens["rows"] < report["usable"] else ""
        facts["Tokens"] = "{total:,}, of which {trained:,} are trained on".format(**tokens) + sampled
        facts["Row length"] = "{min:,} to {max:,}; median {median:,}, 95% within {p95:,}".format(**tokens)
        facts["Truncation"] = "at {limit:,} tokens: {rows_cut:,} rows cut, {rows_dropped:,} dropped".format(
            **tokens
        )
    for name, value in facts.items():
        print_line(f"{name:<12}{value}")
    for line in ["", *describe_reading(report["columns"], [] if tokens else report["first_row"])]:
        print_line(line)
    if tokens:
        _print_example(tokens["example"])
    for warning in report["warnings"]:
        print_line(f"Warning: {warning}", "yellow")
    for fault in _faults(report)[:SHOWN_PROBLEMS]:
        print_line(f"Bad row: {fault}", "red")
    if report["bad_rows"] > SHOWN_PROBLEMS:
        print_line(f"And {report['bad_rows'] - SHOWN_PROBLEMS:,} more; --json lists up to 1,000.", "red")


def _balance(labels: Mapping[str, int]) -> str:
    total = sum(labels.values())
    shares = [f"{label} {count:,} ({count / total:.1%})" for label, count in labels.items()]
    if len(shares) > SHOWN_LABELS:
        shares[3:-3] = ["..."]
    return f"\n{'':<14}".join([f"{len(labels):,}", *shares])


def _print_example(spans: list[dict[str, Any]]) -> None:
    print_line("\nOne row as the model reads it. It is trained on what is between ⟦ and ⟧.", "bold")
    parts = [(f"⟦{s['text']}⟧", "green") if s["trained"] else (s["text"], "dim") for s in spans]
    stdout.print(Text.assemble(*((printable(text), style) for text, style in parts), "\n"), soft_wrap=True)
