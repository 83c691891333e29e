from pathlib import Path
from typing import Any

import click

from tunewright.base.terminal import print_json
from tunewright.base.text import as_text
from tunewright.cli.flags import json_flag
from tunewright.cli.tables import print_line, print_table
from tunewright.evaluate.display import NONE, Table, number
from tunewright.operations.run_list import list_runs

LONGEST_VALUE = 40


@click.command()
@click.argument("folder", default="runs")
@json_flag
def command(folder: str, as_json: bool) -> None:
    """List the runs in FOLDER (default runs), with their state, data, conclusion and differing settings."""
    runs = list_runs(folder)
    if as_json:
        print_json(runs)
    elif runs:
        header = ["Run", "Stages", "Data", "Conclusion", "Differs in", "State"]
        print_table(Table(header, list(map(_row, runs))), range(len(header)))
    else:
        print_line(f"{folder} holds no run.")


def _row(run: dict[str, Any]) -> list[str]:
    data = "\n".join(Path(file).name for file in run["data"]) or run["task"] or NONE
    found, said = run["conclusion"], NONE
    if found and found["rival"]:
        said = f"{found['verdict']}: {number(found['delta'], signed=True)} against {found['rival']}"
    settings = "\n".join(f"{key}={_short(value)}" for key, value in run["settings"].items())
    return [run["name"], ", ".join(run["stages"]) or NONE, data, said, settings or NONE, run["state"]]


def _short(value: Any) -> str:
    text = " ".join(as_text(value).split())
    return (
        text if len(text) <= LONGEST_VALUE else f"{text[: LONGEST_VALUE // 2]}…{text[-LONGEST_VALUE // 2 :]}"
    )
