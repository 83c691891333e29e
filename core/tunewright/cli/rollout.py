import tempfile
from pathlib import Path
from typing import Any

import click

from tunewright.base.terminal import print_json, printable
from tunewright.cli.flags import json_flag, settings_flags
from tunewright.host.registry import Registry
from tunewright.operations.episodes import roll_out


@click.command()
@settings_flags
@click.option("--adapter", metavar="ADAPTER", help="Let this adapter play, in place of the base model.")
@click.option(
    "--split",
    type=click.Choice(["train", "validation", "test"]),
    help="The split whose examples are played. Default train.",
)
@click.option("--limit", type=int, help="Play a seeded sample of this many examples.")
@click.option("--samples", type=int, help="Episodes for each example. Default 1.")
@click.option(
    "--temperature", type=float, help="The sampling temperature. Default 0, or 1 with several samples."
)
@click.option(
    "--top-p", type=float, help="Sample from the likeliest tokens up to this total probability. Default 1."
)
@click.option("--max-tokens", type=int, help="The longest reply, in tokens. By default the task decides.")
@click.option(
    "--grade/--no-grade",
    default=None,
    help="Whether to score the episodes. By default they are scored if there is a reward.",
)
@click.option(
    "--max-ungraded",
    type=float,
    metavar="SHARE",
    help="Fail if more than this share of the episodes cannot be graded. Default 0.1.",
)
@click.option(
    "--out", type=Path, metavar="FILE", help="The file to write. By default the episodes are printed."
)
@click.option(
    "--format",
    type=click.Choice(["episodes", "steps"]),
    default="episodes",
    help="Write Tunewright's episodes (the default), or elizaOS trajectories with `steps`.",
)
@click.option("--resume", is_flag=True, help="Continue the interrupted rollout into --out.")
@json_flag
@click.pass_obj
def command(registry: Registry, /, out: Path | None, as_json: bool, **values: Any) -> None:
    """Let a model play a task, and write its episodes as JSONL."""
    if out is None:
        if values["resume"]:
            raise click.UsageError("--resume needs the --out of the unfinished rollout.")
        with tempfile.TemporaryDirectory() as scratch:
            roll_out(path := Path(scratch) / "episodes.jsonl", registry=registry, **values)
            click.echo(path.read_text(encoding="utf-8"), nl=False)
        return
    summary = roll_out(out, registry=registry, **values)
    if as_json:
        print_json(summary | {"out": str(out)})
        return
    reward = "" if summary["reward"] is None else f", mean reward {summary['reward']:.3f}"
    counts = f"{summary['truncated']} cut off, {summary['ungraded']} ungraded"
    click.echo(printable(f"Wrote {summary['episodes']} episodes to {out}: {counts}{reward}."))
