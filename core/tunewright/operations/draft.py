"""`init`: a commented recipe that fits a file and this machine."""

import os
from pathlib import Path
from typing import Any

import tomli_w

from tunewright.adapters.models import default_encoder
from tunewright.base.errors import InputError
from tunewright.data.examples import ExampleFile
from tunewright.data.splits import TEST_SHARE, VALIDATION_SHARE
from tunewright.host.job import Job
from tunewright.host.registry import Registry
from tunewright.operations.data_files import Findings, examine, opened
from tunewright.operations.notebook import Rows, stored_inputs

MOST_CPU_ROWS = 5000
MOST_TEST_ROWS = 500


def draft_recipe(
    source: Rows, *, folder: str | Path = ".", registry: Registry | None = None, **values: Any
) -> str:
    """Return the text of a recipe that fits a data file and this machine.

    Its paths are relative to `folder`, where it is to be saved, and where a table is saved for it. Keywords
    are the fields of `Settings`.
    """
    with (
        stored_inputs({"data": source}, folder, registry) as (stored, registry),
        opened(source := stored["data"], values, registry) as (job, file),
    ):
        found = examine(file)
        if found.problems and not job.settings.skip_bad_rows:
            raise InputError(f"{found.problems[0]} To go on without bad rows, add --skip-bad-rows.")
        if not len(found.survey):
            raise InputError(f"{source} has no row to use. {' '.join(found.notes)}")
        device = str(job.context.backend().describe().get("device", "cpu"))
        is_open = _may_be_encoder(job)
        sections = [
            _settings(job, file, found, Path(folder), None if is_open else device),
            _options(job),
            *_training(file, len(found.survey), on_cpu="cpu" in device, is_open=is_open),
            _evaluation(len(found.survey)),
        ]
    return "\n\n".join("\n".join(lines) for lines in sections if lines) + "\n"


def _may_be_encoder(job: Job) -> bool:
    suits = job.task.shape and job.task.shape.predicts
    return bool(suits and default_encoder() and not (job.settings.model or job.settings.backend))


def _settings(job: Job, file: ExampleFile, found: Findings, folder: Path, device: str | None) -> list[str]:
    settings = job.settings
    labels = f", with {len(found.labels):,} labels" if found.labels else ""
    model = [_entry("model", _relative(job.context.model_name(), folder))]
    if device is None:
        model = [
            "# The data picks an encoder or a language model, unless you name a `model`.",
            'student = "auto"',
        ]
    elif not settings.model:
        model.insert(0, f"# Chosen for this machine ({device}). Any chat model can take its place.")
    lines = [
        f"# For {len(found.survey):,} rows in the format '{file.format}'{labels}.",
        "# `tunewright plugins NAME` lists the options of a task, a stage or a reward.",
        _entry("task", job.name),
        "",
        "# A part is held out for the test, unless `test_data` names a file for that.",
        _entry("data", _relative(file.source, folder)),
        *([_entry("skip_bad_rows", True)] if settings.skip_bad_rows else []),
        "",
        *model,
        *([_entry("backend", settings.backend)] if settings.backend else []),
        "",
    ]
    if settings.system_prompt:
        lines += [_entry("system_prompt", settings.system_prompt), ""]
    if file.format == "prompts":
        lines += ["# The rows have no answers, so name a reward before you run this:"]
        return [*lines, '# rewards = ["my_reward.py:score"]']
    lines += ["# Replies are graded in the way that fits the answers. For another way, or a weighted mix:"]
    return [*lines, '# rewards = ["f1", "length@0.2"]']


def _options(job: Job) -> list[str]:
    given = job.task_options.model_dump(mode="json", exclude_unset=True, exclude_none=True)
    options = job.settings.options | given
    return [tomli_w.dumps({"options": options}).strip()] if options else []


def _training(file: ExampleFile, rows: int, on_cpu: bool, is_open: bool) -> list[list[str]]:
    rows = max(1, round(rows * (1 - TEST_SHARE - VALIDATION_SHARE)))
    limit = []
    if on_cpu and not is_open and rows > MOST_CPU_ROWS:
        limit = [f"limit = {MOST_CPU_ROWS}  # a sample, as a CPU is slow; remove this line to use every row"]
    grpo = ["[[stages]]", 'kind = "grpo"', f"steps = {20 if on_cpu else 200}", "group_size = 8"]
    if file.format == "prompts":
        return [["# Learn from the reward.", *grpo]]
    sft = [
        "# Imitate the answers. Unless you set them, epochs, batch_size and rank are fitted to the rows.",
        "[[stages]]",
        'kind = "sft"',
        *limit,
        "# validate_every = 50  # by default it validates up to four times",
    ]
    if file.format == "preference":
        return [
            sft,
            ["# Then prefer the chosen reply to the rejected one.", "[[stages]]", 'kind = "dpo"', *limit],
        ]
    if file.format == "text":
        return [sft]
    return [sft, ["# To go on and learn from the reward:", *(f"# {line}" for line in grpo)]]


def _evaluation(rows: int) -> list[str]:
    lines = [
        "# Compare with the base model and its rivals on the held-out rows.",
        "[[stages]]",
        'kind = "eval"',
    ]
    return lines + [f"limit = {MOST_TEST_ROWS}"] * (rows * TEST_SHARE > MOST_TEST_ROWS)


def _entry(key: str, value: object) -> str:
    return tomli_w.dumps({key: value}).strip()


def _relative(source: str, folder: Path) -> str:
    """A path as the recipe sees it. One that is far from the recipe stays absolute."""
    path = Path(source).expanduser()
    if not path.exists():
        return source
    relative = Path(os.path.relpath(path.resolve(), folder.resolve()))
    return (path.resolve() if relative.parts[:2] == ("..", "..") else relative).as_posix()
