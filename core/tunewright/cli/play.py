import json
from typing import Any

import click

from tunewright.base.episodes import Split
from tunewright.base.errors import InputError, RunError
from tunewright.base.terminal import printable, stderr, stdout
from tunewright.chat.model import Sampling
from tunewright.cli.flags import json_flag, judge_flags, options_flag
from tunewright.cli.person import Person
from tunewright.host.job import Job
from tunewright.host.registry import Registry
from tunewright.operations.keywords import open_context
from tunewright.play.player import Player


@click.command()
@click.option(
    "--task",
    metavar="NAME",
    help="The task, as `tunewright plugins` lists it, or FILE.py:CLASS. With --data alone it is dataset.",
)
@click.option("--data", metavar="FILE", help="A data file, a folder of them or a Hub dataset.")
@click.option(
    "--split",
    type=click.Choice(["train", "validation", "test"]),
    default="train",
    show_default=True,
    help="The split that the example is taken from.",
)
@click.option("--seed", type=int, default=0, show_default=True, help="The seed that picks the example.")
@click.option("--example", "wanted", metavar="ID", help="Play this example of the split.")
@click.option(
    "--reward",
    "rewards",
    multiple=True,
    metavar="SPEC[@WEIGHT]",
    help="Grade with this reward in place of the task's own: a name or FILE.py:FUNCTION.",
)
@judge_flags
@options_flag
@json_flag
@click.pass_obj
def command(registry: Registry, /, split: Split, wanted: str | None, as_json: bool, **values: Any) -> None:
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
