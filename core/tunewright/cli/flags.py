"""Flags that several commands share. Each gives the keyword that `Settings` has for it."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

from tunewright.base.options import parse_assignments
from tunewright.data.text import read_text

F = TypeVar("F", bound=Callable[..., Any])


def combine(*flags: Callable[[F], F]) -> Callable[[F], F]:
    def decorate(function: F) -> F:
        for flag in reversed(flags):
            function = flag(function)
        return function

    return decorate


json_flag = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")

resume_flag = click.option("--resume", is_flag=True, help="Finish the stopped run in --out.")

skip_bad_rows_flag = click.option(
    "--skip-bad-rows", is_flag=True, default=None, help="Count bad rows and go on without them."
)

options_flag = click.option(
    "-o",
    "--option",
    "options",
    multiple=True,
    metavar="KEY=VALUE",
    callback=lambda _context, _flag, values: parse_assignments(values),
    help="An option of the task, or of train., backend., judge., sandbox. or reward.NAME.",
)

model_flags = combine(
    click.option("--model", metavar="ID", help="The base model: a Hub id or a folder."),
    click.option("--backend", metavar="NAME", help="By default mlx on Apple Silicon and torch elsewhere."),
)

judge_flags = combine(
    click.option("--judge", metavar="PROVIDER:MODEL", help="Such as local:MODEL or openai:MODEL."),
    click.option("--judge-url", metavar="URL", help="Where an openai-compatible judge listens."),
)

system_prompt_flag = click.option(
    "--system-prompt-file",
    "system_prompt",
    metavar="FILE",
    callback=lambda _context, _flag, path: read_text(path).strip() if path else None,
    help="Use this in place of the task's system prompt.",
)

constraint_flag = click.option(
    "--constraint",
    metavar="SPEC",
    help="Which replies are possible: auto (the default), none, choices:A,B, regex:PATTERN or SCHEMA.json.",
)
settings_flags = combine(
    click.option("--task", metavar="NAME", help="See `tunewright plugins`. With --data alone: dataset."),
    click.option("--data", metavar="FILE", help="Your own rows."),
    model_flags,
    click.option("--seed", type=int, help="Default 0."),
    click.option(
        "--reward", "rewards", multiple=True, metavar="SPEC[@WEIGHT]", help="A name or FILE.py:NAME."
    ),
    judge_flags,
    system_prompt_flag,
    constraint_flag,
    skip_bad_rows_flag,
    options_flag,
)

file_flags = combine(
    click.option("--task", metavar="NAME", help="The task whose rows these are. By default, one that fits."),
    system_prompt_flag,
    skip_bad_rows_flag,
    options_flag,
)
