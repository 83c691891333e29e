"""A file as one model would train on it: lengths, what the limit would cut, and an example."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import numpy as np

from tunewright.base.episodes import Example
from tunewright.chat.template import Template
from tunewright.compute.policy import Row
from tunewright.host.job import Job
from tunewright.train.encoding import truncate, weighted_rows


def token_report(
    job: Job, examples: Sequence[Example], max_tokens: int | None, warnings: list[str]
) -> dict[str, Any]:
    template = job.context.template()
    limit = min(max_tokens or template.context_length, template.context_length)
    lengths = []
    trained = cut = emptied = lost = 0
    shown: Row | None = None
    for example in examples:
        demonstration = job.task.demonstration(example)
        rows = weighted_rows(template, demonstration, job.settings.system_prompt) if demonstration else []
        rows = rows or [Row(template.prompt(example.messages, example.tools)[0], ())]
        kept = [truncate(row, limit) for row in rows]
        before, after = (sum(len(row.targets) for row in each) for each in (rows, kept))
        lengths.append(max(len(row.tokens) for row in rows))
        trained, lost = trained + after, lost + before - after
        cut += 0 < after < before
        emptied += lengths[-1] > limit and not after
        shown = shown or kept[-1]
    assert shown is not None
    if cut:
        warnings.append(
            f"{cut:,} of {len(examples):,} rows lose the end of their answer to {limit:,} tokens."
        )
    if emptied:
        warnings.append(f"{emptied:,} of {len(examples):,} rows have no answer left within {limit:,} tokens.")
    shortest, median, p95, longest = map(int, np.percentile(lengths, [0, 50, 95, 100], method="higher"))
    return {
        "model": job.context.model_name(),
        "rows": len(examples),
        **{"min": shortest, "median": median, "p95": p95, "max": longest},
        **{"total": sum(lengths), "trained": trained},
        **{"limit": limit, "rows_cut": cut, "rows_dropped": emptied, "trained_tokens_lost": lost},
        "example": _spans(template, shown),
    }


def _spans(template: Template, row: Row) -> list[dict[str, Any]]:
    targets = set(row.targets)
    return [
        {"text": template.decode([token for _, token in run]), "trained": trained}
        for trained, run in groupby(enumerate(row.tokens), key=lambda entry: entry[0] in targets)
    ]
