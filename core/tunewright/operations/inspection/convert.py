"""`data convert`: any format as chat rows, which read back as the same examples."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tunewright.base.episodes import Example
from tunewright.chat.chat import with_system_prompt
from tunewright.host.job import Job
from tunewright.host.registry import Registry
from tunewright.operations.inspection.opening import opened


def convert_data(
    source: str | Path, *, registry: Registry | None = None, **values: Any
) -> Iterator[dict[str, Any]]:
    """Convert a data file to rows with OpenAI-style `messages`. Keywords are the fields of `Settings`."""
    with opened(source, values, registry) as (job, file):
        for example in file.read(job.settings.skip_bad_rows):
            yield _chat_row(job, example, file.format == "preference")


def _chat_row(job: Job, example: Example, paired: bool) -> dict[str, Any]:
    demonstration = job.task.demonstration(example)
    if demonstration and demonstration.text is not None:
        return {"messages": [{"role": "assistant", "content": demonstration.text}]}
    shown = demonstration or example
    row: dict[str, Any] = {"messages": with_system_prompt(shown.messages, job.settings.system_prompt)}
    if shown.tools:
        row["tools"] = list(shown.tools)
    if paired and (pair := job.task.preference(example)):
        # A demonstration may respell the reply, and the two would then be read back as two turns.
        row["messages"] = with_system_prompt([*pair.prompt, *pair.chosen], job.settings.system_prompt)
        row |= {"chosen": list(pair.chosen), "rejected": list(pair.rejected)}
    return row
