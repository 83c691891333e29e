from pathlib import Path
from typing import Any

import click

from tunewright.base.terminal import print_json
from tunewright.cli.flags import json_flag, resume_flag, settings_flags
from tunewright.cli.tables import print_line, print_table
from tunewright.evaluate.learning_curve import curve_sentence, curve_table
from tunewright.host.registry import Registry
from tunewright.operations.runs import learning_curve


@click.command()
@settings_flags
@click.option("--out", type=Path, required=True, metavar="DIR", help="The run folder.")
@click.option(
    "--points",
    type=click.IntRange(2),
    default=4,
    help="How many sizes to train on, each twice the last. Default 4.",
)
@click.option("--limit", type=int, help="The largest size. By default all training rows.")
@click.option(
    "--split",
    type=click.Choice(["validation", "test"]),
    default="test",
    help="The split to score on. Default test.",
)
@resume_flag
@json_flag
@click.pass_obj
def command(registry: Registry, /, as_json: bool, **values: Any) -> None:
    """See whether more rows would help: train the adapter and tfidf on growing samples of the rows."""
    curve = learning_curve(registry=registry, **values)
    if as_json:
        print_json(curve)
        return
    print_table(curve_table(curve), ())
    print_line(f"Report: {values['out'] / 'learning-curve.html'}")
    print_line(curve_sentence(curve), "bold")
