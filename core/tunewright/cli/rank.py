from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click

from tunewright.base.terminal import print_json
from tunewright.cli.flags import combine, json_flag, judge_flags, options_flag
from tunewright.cli.tables import print_line
from tunewright.host.registry import Registry
from tunewright.judging.rubric import NAMED
from tunewright.operations.episodes import rank_file

judged_file_flags = combine(
    click.option(
        "--out", type=Path, required=True, metavar="FILE", help="The JSONL file to write or finish."
    ),
    click.option("--max-ungraded", type=float, help="Fail above this share of failed rows. Default 0.1."),
    click.option("--backend", metavar="NAME", help="The backend that a local judge runs on."),
    click.option("--skip-bad-rows", is_flag=True, help="Count bad rows and go on without them."),
    options_flag,
    json_flag,
)


@click.command()
@click.argument("file")
@judge_flags
@click.option("--rubric", metavar="NAME|FILE", help=f"A text file, or one of {', '.join(NAMED)}.")
@click.option(
    "--mode",
    type=click.Choice(["rubric", "group"]),
    help="Score each row alone (the default), or attempts at one problem against each other.",
)
@click.option("--known-score", metavar="FIELD", help="Measure the judge against this field. Default score.")
@click.option("--reference/--no-reference", default=True, help="Show the judge known answers. On by default.")
@click.option("--seed", type=int, help="The seed that shuffles each group's order. Default 0.")
@judged_file_flags
@click.pass_obj
def command(registry: Registry, /, file: str, as_json: bool, **values: Any) -> None:
    """Score the trajectories, episodes or chats in FILE from 0 to 1. Run it again to resume."""
    summary = rank_file(file, registry=registry, **values)
    if as_json:
        print_json(summary)
        return
    lines = [f"Scored {summary['scored']} of {summary['rows']} rows; mean score {summary['mean_score']:.3f}."]
    if summary["agreement"]:
        lines += _agreement_lines(summary["agreement"])
    print_line("\n".join([*lines, f"Written to {summary['out']}"]))


def _agreement_lines(agreement: Mapping[str, Any]) -> list[str]:
    forms = {
        "spearman": "rank correlation  {spearman:.2f} (p = {p_value:.2g})",
        "auc": "AUC               {auc:.2f} (chance is 0.50)",
        "accuracy": "same side of 0.5  {accuracy:.1%} (always the commoner side: {majority:.1%})",
        "mean_error": "mean error        {mean_error:.3f}",
    }
    figures = [f"  {form.format(**agreement)}" for key, form in forms.items() if agreement[key] is not None]
    return [
        f"Agreement with {agreement['n']} known scores:",
        *(figures or ["  too little variation to tell"]),
    ]
