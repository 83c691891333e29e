"""Finding the task that reads a file."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any

from tunewright.base.errors import InputError
from tunewright.base.settings import Settings
from tunewright.data.examples import ExampleFile
from tunewright.data.layouts import UnknownLayout
from tunewright.data.reader import Problem
from tunewright.host.context import Context
from tunewright.host.job import Job
from tunewright.host.registry import Registry
from tunewright.operations.keywords import open_context


@contextmanager
def opened(
    source: str | Path, values: Mapping[str, Any], registry: Registry | None
) -> Iterator[tuple[Job, ExampleFile]]:
    """Open a file with its task: the named one, else `dataset`, else any task that can read the rows."""
    with open_context({**values, "data": str(source)}, str(source), registry) as context:
        job, settings, registry = Job(context), context.settings, context.registry
        try:
            file = open_file(job, source)
        except UnknownLayout:
            # Tasks with libraries of their own take seconds to import, and are used only when named.
            light = [e.plugin.name for e in registry.entries if e.kind == "task" and not e.plugin.requires]
            names = [] if settings.task else light
            task = next((name for name in names if _reads(name, settings, registry)), None)
            if task is None:
                raise
        else:
            yield job, file
            return
    with opened(source, {**values, "task": task}, registry) as found:
        yield found


def open_file(job: Job, source: str | Path) -> ExampleFile:
    if not hasattr(job.task, "open_file"):
        raise InputError(f"The task '{job.name}' reads no data files. Leave --task out.")
    file: ExampleFile = job.task.open_file(str(source))
    return file


def _reads(task: str, settings: Settings, registry: Registry) -> bool:
    with suppress(InputError), Context(settings.model_copy(update={"task": task}), registry) as context:
        file = open_file(Job(context), str(settings.data))
        return not all(isinstance(row, Problem) for row in islice(file.scan(), 20))
    return False
