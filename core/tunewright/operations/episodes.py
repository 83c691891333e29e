"""`rollout` and `rank`: writing a model's episodes to a file, and having a judge score them."""

from pathlib import Path
from typing import Any, get_args

from tunewright.base.errors import InputError, suggest
from tunewright.base.files import check_new
from tunewright.host.context import Context
from tunewright.host.job import Job
from tunewright.host.registry import Registry
from tunewright.operations.keywords import judge_settings, parse_keywords
from tunewright.operations.notebook import Rows, reads_rows
from tunewright.records import migrate
from tunewright.rollout.rank import RankOptions, rank
from tunewright.rollout.stage import Format, Rollout, RolloutOptions, unfinished_journal


@reads_rows
def roll_out(
    out: str | Path,
    *,
    format: Format = "episodes",
    resume: bool = False,
    registry: Registry | None = None,
    **values: Any,
) -> dict[str, Any]:
    """Let a model play a task, write the episodes to `out` as JSONL, and return a summary.

    The format `steps` writes them as elizaOS trajectories. Other keywords are the fields of `Settings` and
    the options of the stage `rollout`.
    """
    if format not in get_args(Format):
        raise InputError(f"rollout: unknown format '{format}'. {suggest(format, get_args(Format))}")
    source = None if values.get("adapter") in (None, "base") else str(values["adapter"])
    settings, options = parse_keywords(values, RolloutOptions, "rollout", registry, source)
    check_new(out := Path(out))
    if (unfinished := unfinished_journal(out)).path.exists() and not resume:
        raise InputError(f"An unfinished rollout is in {unfinished.path}. Add --resume, or delete it.")
    settings.options = migrate.rollout_options(next(unfinished.stream(), None)) | settings.options
    with Context(settings, registry) as context:
        rollout = Rollout(Job(context), options)
        rollout.check(source)
        return rollout.write(out, source, settings.seed, format)


@reads_rows
def rank_file(
    source: Rows, out: str | Path, *, registry: Registry | None = None, **values: Any
) -> dict[str, Any]:
    """Write the rows of `source` to `out` with a judge's scores, and return a summary.

    Keywords are `judge`, the other fields of `Settings`, and the options of the stage `rank`.
    """
    settings, options = judge_settings(values, RankOptions, "rank")
    with Context(settings, registry) as context:
        return rank(context, source, Path(out).expanduser(), options)
