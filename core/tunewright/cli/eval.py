"""The commands that measure adapters: `eval` and `learning-curve`."""

from pathlib import Path
from typing import Any

import click

from tunewright.base.terminal import print_json
from tunewright.cli.flags import (
    HELD_OUT_SPLITS,
    json_flag,
    option_flags,
    resume_flag,
    run_folder_flag,
    sampling_flags,
    settings_flags,
)
from tunewright.cli.launch import processes_flag
from tunewright.cli.tables import print_evaluation, print_line, print_table
from tunewright.evaluate.conclusion import check_bar, check_requirement
from tunewright.evaluate.learning_curve import curve_sentence, curve_table
from tunewright.evaluate.stage import EvalOptions
from tunewright.host.registry import Registry
from tunewright.operations.runs import evaluate_models, learning_curve


@click.command()
@settings_flags
@click.option(
    "--adapter",
    "adapters",
    multiple=True,
    metavar="[NAME=]ADAPTER",
    help="An adapter to compare: a folder or a Hub id.",
)
@option_flags(EvalOptions, "--candidate NAME=MODEL", "--split", "--limit")
@sampling_flags
@option_flags(EvalOptions, "--rival NAME", "--predictions NAME=FILE", "--train-data FILE", "--metric NAME")
@click.option(
    "--require",
    type=click.Choice(["better", "not-worse"]),
    help="Exit with 1 unless the last adapter meets this.",
)
@click.option(
    "--margin", type=click.FloatRange(0), help="How far behind still counts as not-worse. Default 0.02."
)
@click.option("--against", metavar="NAME", help="Apply --require to this model or rival, not to all.")
@click.option("--at-least", type=float, metavar="VALUE", help="Exit with 1 if the headline metric is lower.")
@click.option("--at-most", type=float, metavar="VALUE", help="The same, for a metric where lower is better.")
@option_flags(EvalOptions, "--cache")
@click.option("--out", type=Path, metavar="DIR", help="Keep the results here, not in the adapter's run.")
@resume_flag
@processes_flag
@json_flag
@click.pass_obj
def eval_command(
    registry: Registry,
    /,
    as_json: bool,
    require: Any,
    margin: float | None,
    against: str | None,
    at_least: float | None,
    at_most: float | None,
    **values: Any,
) -> None:
    """Compare adapters with their base model and rivals, on the same examples. --data is evaluated whole."""
    if (margin is not None or against) and not require:
        raise click.UsageError("--margin and --against need --require.")
    if at_least is not None and at_most is not None:
        raise click.UsageError("Give --at-least or --at-most, not both.")
    result = evaluate_models(registry=registry, **values)
    if as_json:
        print_json(result)
    else:
        print_evaluation(result, values["out"])
    check_bar(result, at_least, at_most)
    if require:
        check_requirement(result, require, 0.02 if margin is None else margin, against)


@click.command()
@settings_flags
@run_folder_flag
@click.option(
    "--points",
    type=click.IntRange(2),
    default=4,
    help="How many sizes to train on, each twice the last. Default 4.",
)
@click.option("--limit", type=int, help="The largest size. By default all training rows.")
@click.option("--split", type=HELD_OUT_SPLITS, default="test", help="The split to score on. Default test.")
@resume_flag
@json_flag
@click.pass_obj
def learning_curve_command(registry: Registry, /, as_json: bool, **values: Any) -> None:
    """See whether more rows would help: train the adapter and tfidf on growing samples of the rows."""
    curve = learning_curve(registry=registry, **values)
    if as_json:
        print_json(curve)
        return
    print_table(curve_table(curve), ())
    print_line(f"Report: {values['out'] / 'learning-curve.html'}")
    print_line(curve_sentence(curve), "bold")
