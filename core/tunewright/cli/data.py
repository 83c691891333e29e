"""The `data` commands."""

import json
import shutil
import sys
import tempfile
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import click
from rich.text import Text

from tunewright.base.episodes import Split
from tunewright.base.errors import InputError
from tunewright.base.files import atomic_file, check_new, private_outputs, write_atomic
from tunewright.base.terminal import print_json, printable, stderr, stdout
from tunewright.cli.flags import (
    SPLITS,
    file_flags,
    json_flag,
    judge_flags,
    judged_file_flags,
    option_flags,
    options_flag,
)
from tunewright.cli.tables import print_line
from tunewright.data.examples import describe_reading
from tunewright.host.job import Job
from tunewright.host.registry import Registry
from tunewright.operations.data_files import chat_row, check_data, convert_data
from tunewright.operations.keywords import open_context
from tunewright.operations.label import LabelOptions, label_file

SHOWN_PROBLEMS = 10
SHOWN_LABELS = 8
# JSON allows these inside a string, but many programs take them for the end of a line or act on them.
ESCAPES = {code: f"\\u{code:04x}" for code in (0x2028, 0x2029, *range(0x7F, 0xA0))}

out_flag = click.option(
    "--out", type=Path, metavar="FILE", help="The file to write. By default the rows are printed."
)


@click.command()
@click.argument("source", metavar="FILE")
@click.option("--against", metavar="OTHER", help="Count the rows that have a relative in OTHER.")
@click.option("--model", metavar="ID", help="Also count this model's tokens, and show what is trained on.")
@click.option("--max-tokens", type=click.IntRange(1), help="The longest row. By default the model's context.")
@file_flags
@json_flag
@click.pass_obj
def check_command(registry: Registry, /, as_json: bool, **values: Any) -> None:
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
        **({"Layout": report["layout"]} if report["layout"] else {}),
        "Format": f"{report['format']}{task}",
        "Rows": f"{report['rows']:,}, of which {report['usable']:,} can be used",
        "Duplicates": f"{report['duplicates']:,}",
    }
    if (groups := report["groups"])["by"]:
        reasons = "; ".join(f"{reason} ({count:,})" for reason, count in groups["by"].items())
        first = "the first " * (groups["rows"] < report["usable"])
        facts["Groups"] = f"{groups['groups']:,} in {first}{groups['rows']:,} rows, by {reasons}"
    if report["shape"]:
        facts["Shape"] = "{shape}, as {shape_reason}".format(**report)
    if report["labels"]:
        facts["Labels"] = _balance(report["labels"], report["usable"])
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


def _balance(labels: Mapping[str, int], rows: int) -> str:
    shares = [f"{label} {count:,} ({count / rows:.1%})" for label, count in labels.items()]
    if len(shares) > SHOWN_LABELS:
        shares[3:-3] = ["..."]
    return f"\n{'':<14}".join([f"{len(labels):,}", *shares])


def _print_example(spans: list[dict[str, Any]]) -> None:
    print_line("\nOne row as the model reads it. It is trained on what is between ⟦ and ⟧.", "bold")
    parts = [(f"⟦{s['text']}⟧", "green") if s["trained"] else (s["text"], "dim") for s in spans]
    stdout.print(Text.assemble(*((printable(text), style) for text, style in parts), "\n"), soft_wrap=True)


@click.command()
@click.argument("source", metavar="FILE")
@out_flag
@file_flags
@click.pass_obj
def convert_command(registry: Registry, /, out: Path | None, **values: Any) -> None:
    """Print FILE as chat JSONL: the conversations that training would see."""
    check_new(out)
    # Nothing appears until every row has been read, so a bad one never leaves half a file.
    with private_outputs(), tempfile.TemporaryFile() as whole:
        for row in convert_data(registry=registry, **values):
            whole.write(f"{json.dumps(row, ensure_ascii=False).translate(ESCAPES)}\n".encode())
        whole.seek(0)
        with atomic_file(out) if out else nullcontext(sys.stdout.buffer) as file:
            shutil.copyfileobj(whole, file)
            file.flush()


@click.command()
@click.option(
    "--task", default="should-respond", show_default=True, metavar="NAME", help="The task to generate."
)
@click.option("--split", type=SPLITS, default="train", show_default=True, help="The split to write.")
@click.option("--limit", type=click.IntRange(1), help="Write a seeded sample of this many rows.")
@click.option("--seed", type=int, default=0, show_default=True, help="The random seed.")
@click.option(
    "--format",
    "form",
    type=click.Choice(["native", "chat"]),
    default="native",
    show_default=True,
    help="Write the task's own rows, or each prompt with its answer as chat messages.",
)
@out_flag
@options_flag
@click.pass_obj
def generate_command(
    registry: Registry, /, split: Split, limit: int | None, form: str, out: Path | None, **values: Any
) -> None:
    """Write a generated task's rows as JSONL. The task's options decide how many there are."""
    check_new(out)
    with open_context(values, "data generate", registry) as context:
        job = Job(context)
        examples = job.examples(split, limit)
        if limit and len(examples) < limit:
            raise InputError(
                f"The task has {len(examples)} {split} rows, fewer than --limit. "
                f"`tunewright plugins {job.name}` lists the options that make more."
            )
        rows = [e.row if e.row and form == "native" else chat_row(job, e) for e in examples]
    text = "".join(json.dumps(row) + "\n" for row in rows)
    if out:
        write_atomic(out, text)
        stderr.print(f"Wrote {len(rows)} rows to {out}.", soft_wrap=True)
    else:
        click.echo(text, nl=False)


@click.command()
@click.argument("file")
@judge_flags
@click.option("--task", metavar="NAME", help="Take the labels and their rules from this task.")
@click.option("--labels", metavar="A,B,...", help="The allowed labels, without a task.")
@option_flags(LabelOptions, "--rubric FILE", "--field NAME", "--agent NAME", "--history")
@judged_file_flags
@click.pass_obj
def label_command(registry: Registry, /, file: str, as_json: bool, **values: Any) -> None:
    """Have a judge label the rows of FILE, and mark them model-labelled. Run it again to resume."""
    summary = label_file(file, registry=registry, **values)
    if as_json:
        print_json(summary)
        return
    lines = [f"The judge labelled {summary['labelled']} of {summary['rows']} rows."]
    lines += [f"  {count:>6}  {label}" for label, count in summary["labels"].items()]
    if summary["already_labelled"]:
        lines.append(f"{summary['already_labelled']} more had a label, and keep it.")
    print_line("\n".join([*lines, f"Written to {summary['out']}"]))
