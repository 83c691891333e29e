"""Flags that several commands share. Each gives the keyword that `Settings` has for it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from tunewright.base.options import parse_assignments
from tunewright.data.text import read_text
from tunewright.host.registry import Registry

F = TypeVar("F", bound=Callable[..., Any])

SPLITS = click.Choice(["train", "validation", "test"])
HELD_OUT_SPLITS = click.Choice(["validation", "test"])


def combine(*flags: Callable[[F], F]) -> Callable[[F], F]:
    def decorate(function: F) -> F:
        for flag in reversed(flags):
            function = flag(function)
        return function

    return decorate


json_flag = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
"""A click decorator that adds `--json`, passed to the command as `as_json`."""

run_folder_flag = click.option("--out", type=Path, required=True, metavar="DIR", help="The run folder.")

resume_flag = click.option("--resume", is_flag=True, help="Continue the interrupted run in the --out folder.")

skip_bad_rows_flag = click.option(
    "--skip-bad-rows", is_flag=True, default=None, help="Leave out and count the rows that cannot be read."
)

options_flag = click.option(
    "-o",
    "--option",
    "options",
    multiple=True,
    metavar="KEY=VALUE",
    callback=lambda _context, _flag, values: parse_assignments(values),
    help="Set an option of the task, or of another part with a prefix such as train. or backend.",
)
"""A click decorator that adds `-o KEY=VALUE`, passed to the command as the dict `options`."""


def _check_backend(context: click.Context, _: click.Parameter, name: str | None) -> str | None:
    """A missing key is named first, as no other correction would let the command run."""
    if name and (registry := context.find_object(Registry)):
        registry.check_environment("backend", name)
    return name


model_flags = combine(
    click.option("--model", metavar="ID", help="The base model: a Hub id or a folder."),
    click.option(
        "--backend",
        metavar="NAME",
        callback=_check_backend,
        is_eager=True,
        help="What runs the model. By default mlx on Apple Silicon and torch elsewhere.",
    ),
)
"""A click decorator that adds `--model` and `--backend`."""

judge_flags = combine(
    click.option(
        "--judge",
        metavar="PROVIDER:MODEL",
        help="The model that acts as the judge, such as local:MODEL or openai:MODEL.",
    ),
    click.option("--judge-url", metavar="URL", help="The address of an openai-compatible judge."),
)
"""A click decorator that adds `--judge` and `--judge-url`."""

server_flags = combine(
    click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on."),
    click.option(
        "--port",
        type=click.IntRange(0, 65535),
        default=8000,
        show_default=True,
        help="The port to listen on. 0 picks a free one.",
    ),
    click.option(
        "--api-key", envvar="TUNEWRIGHT_API_KEY", show_envvar=True, help="Require this bearer token."
    ),
    click.option("--no-api-key", is_flag=True, help="Let other machines in without a key."),
)


def _read_prompt(path: str) -> str:
    if not (prompt := read_text(path).strip()):
        raise click.BadParameter(f"{path} is empty. Write the system prompt in it, or leave the flag out.")
    return prompt


system_prompt_flag = click.option(
    "--system-prompt-file",
    "system_prompt",
    metavar="FILE",
    callback=lambda _context, _flag, path: _read_prompt(path) if path else None,
    help="Use the text of this file in place of the task's system prompt.",
)

constraint_flag = click.option(
    "--constraint",
    metavar="SPEC",
    help="Which replies are possible: auto (the default), none, choices:A,B, regex:PATTERN or SCHEMA.json.",
)
thinking_flag = click.option(
    "--thinking",
    type=click.Choice(["auto", "on", "off", "template"]),
    help="Whether a model that can reason does so. By default as the adapter or the task's answers do.",
)
reward_flag = click.option(
    "--reward",
    "rewards",
    multiple=True,
    metavar="SPEC[@WEIGHT]",
    help="Grade with this reward in place of the task's own: a name or FILE.py:FUNCTION.",
)

task_flag = click.option(
    "--task",
    metavar="NAME",
    help="The task, as `tunewright plugins` lists it, or FILE.py:CLASS. With --data alone it is dataset.",
)

settings_flags = combine(
    task_flag,
    click.option(
        "--data",
        metavar="FILE",
        multiple=True,
        callback=lambda _context, _flag, files: list(files) if files[1:] else next(iter(files), None),
        help="A data file, a folder of them or a Hub dataset. Repeat it to add training rows to the first.",
    ),
    model_flags,
    click.option("--seed", type=int, help="The random seed. Default 0."),
    reward_flag,
    judge_flags,
    system_prompt_flag,
    constraint_flag,
    thinking_flag,
    skip_bad_rows_flag,
    options_flag,
)
"""A click decorator that adds the flags for `Settings`, such as `--task`, `--data` and `--model`."""

file_flags = combine(
    click.option("--task", metavar="NAME", help="The task whose rows these are. By default, one that fits."),
    system_prompt_flag,
    skip_bad_rows_flag,
    options_flag,
)

sampling_flags = combine(
    click.option("--samples", type=int, help="Episodes for each example. Default 1."),
    click.option(
        "--temperature", type=float, help="The sampling temperature. Default 0, or 1 with several samples."
    ),
    click.option(
        "--top-p",
        type=float,
        help="Sample from the likeliest tokens up to this total probability. Default 1.",
    ),
    click.option("--max-tokens", type=int, help="The longest reply, in tokens. By default the task decides."),
)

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
