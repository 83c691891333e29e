"""Examples to training rows, cut to the length limit. Whatever is cut or left out is reported."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tunewright.base.episodes import Demonstration, Example
from tunewright.base.errors import InputError
from tunewright.chat.chat import with_system_prompt
from tunewright.chat.rows import demonstration_rows
from tunewright.chat.template import Template
from tunewright.compute.policy import Row

log = logging.getLogger(__name__)


def weighted_rows(
    template: Template, demonstration: Demonstration, system_prompt: str | None = None
) -> list[Row]:
    """Tokenise a demonstration into rows.

    A row has one weight, so replies of different weights are trained in rows of their own.
    """
    messages = with_system_prompt(demonstration.messages, system_prompt)
    weights = {message.get("weight", 1) for message in messages if message["role"] == "assistant"}
    if weights <= {0, 1}:
        return demonstration_rows(template, replace(demonstration, messages=messages))
    rows = []
    for weight in sorted(weights - {0}):
        marked = [message | {"weight": int(message.get("weight", 1) == weight)} for message in messages]
        part = demonstration_rows(template, replace(demonstration, messages=marked))
        rows += [replace(row, weight=weight) for row in part]
    return rows


@dataclass(frozen=True)
class Encoder:
    rows: Callable[[Example], list[Row]]  # empty where the example has nothing for this method
    usable: Callable[[list[Row]], bool]  # whether what the limit left still teaches something
    lacking: str  # what such examples lack
    remedy: str  # for when all of them do

    def encode(self, examples: Sequence[Example], limit: int, split: str = "train") -> dict[str, list[Row]]:
        """The rows of each example that can be trained on, by its id."""
        encoded: dict[str, list[Row]] = {}
        lacking = cut = emptied = 0
        for example in examples:
            rows = self.rows(example)
            too_long = any(len(row.tokens) > limit for row in rows)
            kept = [row for row in (truncate(row, limit) for row in rows) if row.targets]
            if self.usable(kept):
                encoded[example.id] = kept
                cut += too_long
            elif too_long:
                emptied += 1
            else:
                lacking += 1
        if not encoded and emptied:
            raise InputError(f"The limit of {limit} tokens cuts every answer off. Raise --max-tokens.")
        if not encoded:
            raise InputError(f"The {split} examples have no {self.lacking}. {self.remedy}")
        total = f"of {len(examples)} {'' if split == 'train' else split + ' '}examples"
        if lacking:
            log.warning(f"{lacking} {total} have no {self.lacking} and are left out.")
        if emptied:
            log.warning(f"{emptied} {total} are dropped: {limit} tokens end before their answer.")
        if cut:
            log.warning(f"{cut} {total} lose the end of their answer to the limit of {limit} tokens.")
        return encoded


def truncate(row: Row, limit: int) -> Row:
    if len(row.tokens) <= limit:
        return row
    return replace(row, tokens=row.tokens[:limit], targets=[at for at in row.targets if at < limit])
