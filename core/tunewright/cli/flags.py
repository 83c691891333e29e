"""Flags that several commands share. Each gives the keyword that `Settings` has for it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args, get_origin

import click

from tunewright.base.options import Options, kinds_of, parse_assignments
from tunewright.base.settings import Settings
from tunewright.data.text import read_text
from tunewright.host.registry import Registry
from tunewright.play.groups import PlayOptions

F = TypeVar("F", bound=Callable[..., Any])

SPLITS = click.Choice(["train", "validation", "test"])
HELD_OUT_SPLITS = click.Choice(["validation", "test"])


def combine(*flags: Callable[[F], F]) -> Callable[[F], F]:
    def decorate(function: F) -> F:
        for flag in reversed(flags):
            function = flag(function)
        return function

    return decorate


def option_flags(model: type[Options], *usages: str) -> Callable[[F], F]:
    """Flags for some of a model's fields, with their types and help. A usage is `--NAME` or `--NAME METAVAR`.

    The flag of a list may be repeated, and may be its name's singular. A flag that is left out gives None.
    """
    return combine(*(_option_flag(model, *usage.split()) for usage in usages))


def _option_flag(model: type[Options], flag: str, metavar: str | None = None) -> Callable[[F], F]:
    name = flag.removeprefix("--").replace("-", "_")
    name += "" if name in model.model_fields else "s"
    field = model.model_fields[name]
    kinds, text = kinds_of(field.annotation), " ".join(str(field.description).split())
    if bool in kinds:
        flag += "" if field.default is False else f"/--no-{flag[2:]}"
        return click.option(flag, name, is_flag=True, default=None, help=text)
    if field.default not in (None, [], {}) and "default" not in text:
        text += f" Default {field.default}."
    choices = [click.Choice(get_args(kind)) for kind in kinds if get_origin(kind) is Literal]
    kind = next(iter([*choices, *kinds & {int, float}]), str)
    return click.option(flag, name, type=kind, multiple=kinds <= {list, dict}, metavar=metavar, help=text)


json_flag = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
"""A click decorator that adds `--json`, passed to the command as `as_json`."""

run_folder_flag = click.option("--out", type=Path, required=True, metavar="DIR", help="The run folder.")

resume_flag = click.option("--resume", is_flag=True, help="Continue the interrupted run in the --out folder.")

skip_bad_rows_flag = option_flags(Settings, "--skip-bad-rows")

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

judge_flags = option_flags(Settings, "--judge PROVIDER:MODEL", "--judge-url URL")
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


def read_prompt(_context: click.Context, _flag: click.Parameter, path: str | None) -> str | None:
    prompt = read_text(path).strip() if path else None
    if prompt == "":
        raise click.BadParameter(f"{path} is empty. Write the system prompt in it, or leave the flag out.")
    return prompt


system_prompt_flag = click.option(
    "--system-prompt-file",
    "system_prompt",
    metavar="FILE",
    callback=read_prompt,
    help="Use the text of this file in place of the task's system prompt.",
)

constraint_flag = option_flags(Settings, "--constraint SPEC")
thinking_flag = option_flags(Settings, "--thinking")
reward_flag = option_flags(Settings, "--reward SPEC[@WEIGHT]")
task_flag = option_flags(Settings, "--task NAME")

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
    option_flags(Settings, "--seed"),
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

sampling_flags = option_flags(PlayOptions, "--samples", "--temperature", "--top-p", "--max-tokens")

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
