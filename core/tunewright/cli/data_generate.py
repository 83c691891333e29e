import json
from pathlib import Path
from typing import Any

import click

from tunewright.base.episodes import Example, Split
from tunewright.base.errors import InputError
from tunewright.base.files import check_new, write_atomic
from tunewright.base.terminal import stderr
from tunewright.cli.flags import options_flag
from tunewright.host.job import Job
from tunewright.host.registry import Registry
from tunewright.operations.keywords import open_context
from tunewright.play.task import Task


@click.command()
@click.option(
    "--task",
    default="should-respond",
    show_default=True,
    metavar="NAME",
    help="The task whose rows are generated.",
)
@click.option(
    "--split",
    type=click.Choice(["train", "validation", "test"]),
    default="train",
    show_default=True,
    help="The split to write.",
)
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
@click.option("--out", type=Path, metavar="FILE", help="The file to write. By default the rows are printed.")
@options_flag
@click.pass_obj
def command(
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
        rows = [e.row if e.row and form == "native" else _chat_row(job.task, e) for e in examples]
    text = "".join(json.dumps(row) + "\n" for row in rows)
    if out:
        write_atomic(out, text)
        stderr.print(f"Wrote {len(rows)} rows to {out}.", soft_wrap=True)
    else:
        click.echo(text, nl=False)


def _chat_row(task: Task, example: Example) -> dict[str, Any]:
    shown = task.demonstration(example) or example
    return {"messages": list(shown.messages)} | ({"tools": list(shown.tools)} if shown.tools else {})
