from typing import Any

import click

from tunewright.base.errors import RunError
from tunewright.base.terminal import print_json
from tunewright.cli.flags import (
    json_flag,
    judge_flags,
    model_flags,
    options_flag,
    reward_flag,
    skip_bad_rows_flag,
)
from tunewright.cli.tables import print_line, print_table
from tunewright.evaluate.coverage import calibration_sentence, coverage_table
from tunewright.host.calibration import Calibration
from tunewright.host.registry import Registry
from tunewright.operations.calibrate import calibrate_adapter


@click.command()
@click.argument("adapter")
@click.option(
    "--max-error", type=float, help="The most that may be wrong among the accepted answers. Default 0.05."
)
@click.option(
    "--data", metavar="FILE", help="Labelled rows that are like the real ones. By default the test rows."
)
@click.option("--out-of-scope", metavar="FILE", help="Inputs that no answer fits. Accepting one is an error.")
@click.option("--max-tokens", type=int, help="The longest reply, in tokens. Default 512.")
@model_flags
@reward_flag
@judge_flags
@skip_bad_rows_flag
@options_flag
@json_flag
@click.pass_obj
def command(registry: Registry, /, adapter: str, as_json: bool, **values: Any) -> None:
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
