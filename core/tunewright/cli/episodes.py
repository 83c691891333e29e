"""The commands that play and score episodes: `play`, `rollout` and `rank`."""

import json
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click

from tunewright.base.episodes import Split
from tunewright.base.errors import InputError, RunError
from tunewright.base.terminal import print_json, printable, stderr, stdout
from tunewright.chat.model import Sampling
from tunewright.cli.flags import (
    SPLITS,
    json_flag,
    judge_flags,
    judged_file_flags,
    option_flags,
    options_flag,
    reward_flag,
    sampling_flags,
    settings_flags,
    task_flag,
)
from tunewright.cli.person import Person
from tunewright.cli.tables import print_line
from tunewright.host.job import Job
from tunewright.host.registry import Registry
from tunewright.judging.grader import NAMED
from tunewright.operations.episodes import rank_file, roll_out
from tunewright.operations.keywords import open_context
from tunewright.play.player import Player
from tunewright.rollout.rank import RankOptions
from tunewright.rollout.stage import RolloutOptions


@click.command()
@task_flag
@click.option("--data", metavar="FILE", help="A data file, a folder of them or a Hub dataset.")
@click.option(
    "--split",
    type=SPLITS,
    default="train",
    show_default=True,
    help="The split that the example is taken from.",
)
@click.option("--seed", type=int, default=0, show_default=True, help="The seed that picks the example.")
@click.option("--example", "wanted", metavar="ID", help="Play this example of the split.")
@reward_flag
@judge_flags
@options_flag
@json_flag
@click.pass_obj
def play_command(
    registry: Registry, /, split: Split, wanted: str | None, as_json: bool, **values: Any
) -> None:
    """Play one episode in the model's place, and see what it would have earned."""
    person = Person(stderr if as_json else stdout)
    with open_context(values, "play", registry) as context:
        job = Job(context)
        examples = [e for e in job.examples(split, None if wanted else 1) if wanted in (None, e.id)]
        if not examples:
            some = job.examples(split)[0].id
            raise InputError(f"No {split} example has the id '{wanted}'. Ids look like '{some}'.")
        job.prepare()
        try:
            episode = context.wait(Player(job.task, person, Sampling()).play(examples[0], values["seed"]))
        except EOFError:
            raise RunError("You left before the episode ended, so it has no score.") from None
        context.wait(job.rewards.grade([episode]))
    person.show(episode.messages)
    score = episode.score
    assert score is not None
    if score.error is not None:
        raise RunError(f"The episode could not be graded: {score.error}.")
    if as_json:
        click.echo(json.dumps(episode.to_json(), default=str))
        return
    metrics = ", ".join(f"{name} {value:.3g}" for name, value in score.metrics.items())
    lines = [f"\nReward {score.value:.3g} on {episode.example.id}", score.feedback, metrics]
    click.echo(printable("\n".join(filter(None, lines))))


@click.command()
@settings_flags
@click.option("--adapter", metavar="ADAPTER", help="Let this adapter play, in place of the base model.")
@option_flags(RolloutOptions, "--split", "--limit", "--grade", "--max-ungraded SHARE")
@sampling_flags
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
def rollout_command(registry: Registry, /, out: Path | None, as_json: bool, **values: Any) -> None:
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


@click.command()
@click.argument("file")
@judge_flags
@click.option("--rubric", metavar="NAME|FILE", help=f"A text file, or one of {', '.join(NAMED)}.")
@option_flags(RankOptions, "--mode", "--known-score FIELD", "--reference")
@click.option("--seed", type=int, help="The seed that shuffles each group's order. Default 0.")
@judged_file_flags
@click.pass_obj
def rank_command(registry: Registry, /, file: str, as_json: bool, **values: Any) -> None:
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
