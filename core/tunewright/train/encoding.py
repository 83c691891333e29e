"""Examples to training rows within the length limit. Whatever is left out is reported."""

import heapq
import logging
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tunewright.base.episodes import Demonstration, Example
from tunewright.base.errors import InputError, Ungraded
from tunewright.base.labels import label_set
from tunewright.chat.chat import with_system_prompt
from tunewright.chat.local import LocalModel
from tunewright.chat.rows import demonstration_rows
from tunewright.chat.template import Template
from tunewright.compute.policy import Row
from tunewright.train.options import TrainOptions

log = logging.getLogger(__name__)

LONGEST_MEASURED = 64  # examples that are tokenised at once in any case, for the estimate of memory
MOST_TOO_LONG = 0.25  # the share of the examples that the model's context may cost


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


class Draft(NamedTuple):
    """An example's rows before they are tokenised. They hold these demonstrations and nothing else."""

    demonstrations: Sequence[Demonstration]
    rows: Callable[[], list[Row]]

    def outline(self) -> tuple[Hashable, int]:
        """The shape of the demonstrations, which settles what a template adds, and their texts' bytes."""
        shape: list[Hashable] = []
        size = 0
        for shown in self.demonstrations:
            shape += [len(shown.messages), bool(shown.text), bool(shown.tools)]
            size += len((shown.text or "").encode()) + (3 * len(ascii(shown.tools)) if shown.tools else 0)
            for message in shown.messages:
                plain = len(message) == 2 and isinstance(message.get("content"), str)
                shape.append(message["role"] if plain else (message["role"], message.get("weight"), *message))
                # Templates indent JSON and wrap each call, for which three times its size leaves room.
                size += len(message["content"].encode()) if plain else 3 * len(ascii(message))
        return tuple(shape), size


class EncodedRows(Mapping[str, Sequence[Row]]):
    """Each example's rows by its id. Those that are sure to fit are tokenised when a step asks for them."""

    def __init__(self) -> None:
        self.entries: dict[str, list[Row] | Draft] = {}

    def __getitem__(self, id: str) -> list[Row]:
        if isinstance(entry := self.entries[id], Draft):
            self.entries[id] = entry = [row for row in entry.rows() if row.targets]
        return entry

    def __contains__(self, id: object) -> bool:
        return id in self.entries

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)


def tokenised(rows: Mapping[str, Sequence[Row]]) -> list[Sequence[Row]]:
    """The rows of the examples that have been tokenised so far, among which are the longest."""
    entries = rows.entries if isinstance(rows, EncodedRows) else rows
    return [entry for entry in entries.values() if not isinstance(entry, Draft)]


@dataclass(frozen=True)
class RowEncoder:
    rows: Callable[[Example], list[Row] | Draft]  # empty where the example has nothing for this method
    usable: Callable[[list[Row]], bool]  # whether what the limit left still teaches something
    lacking: str  # what such examples lack
    remedy: str  # for when all of them do

    def encode(
        self, examples: Sequence[Example], context: int, options: TrainOptions, split: str = "train"
    ) -> EncodedRows:
        """The rows of each example that can be trained on, by its id.

        A token holds at least a byte. So a draft is sure to fit if its bytes do beside the tokens of an
        earlier example of the same shape, which has also shown that the chat template takes that shape.
        """
        encoded, limit = EncodedRows(), min(options.max_tokens or context, context)
        shorten = truncate if options.too_long == "cut" else whole_answers
        room: dict[Hashable, int] = {}  # by shape
        waiting: dict[str, int] = {}  # bytes, by id
        dropped: list[Example] = []
        lacking = cut = 0
        for example in examples:
            rows, shape = self.rows(example), None
            if isinstance(rows, Draft):
                shape, size = rows.outline()
                if size <= room.get(shape, -1):
                    encoded.entries[example.id], waiting[example.id] = rows, size
                    continue
                rows = rows.rows()
            longest = max((len(row.tokens) for row in rows), default=0)
            too_long = longest > limit
            kept = [row for row in (shorten(row, limit) for row in rows) if row.targets]
            if self.usable(kept):
                encoded.entries[example.id] = kept
                room[shape] = max(room.get(shape, -1), limit - longest)
                cut += too_long
            elif too_long:
                dropped.append(example)
            else:
                lacking += 1
        for id in heapq.nlargest(LONGEST_MEASURED, waiting, key=waiting.__getitem__):
            _ = encoded[id]
        if dropped and (not encoded or (split == "train" and options.too_long == "drop")):
            _check_dropped(examples, dropped, limit, is_context=limit == context)
        if not encoded:
            raise InputError(f"The {split} examples have no {self.lacking}. {self.remedy}")
        total, report = f"of {len(examples)} examples", log.warning if split == "train" else log.debug
        if lacking:
            report(f"{lacking} {total} have no {self.lacking} and are left out.")
        if dropped:
            report(
                f"{len(dropped)} {total} are dropped: they do not fit in {limit} tokens with their answer."
            )
        if cut:
            report(f"{cut} {total} are trained only as far as the limit of {limit} tokens allows.")
        return encoded


def _check_dropped(
    examples: Sequence[Example], dropped: Sequence[Example], limit: int, is_context: bool
) -> None:
    """Refuse a length limit that leaves nothing, takes a whole label, or takes many rows unasked."""
    remedy = "Shorten them, or pick a model with a longer context." if is_context else "Raise --max-tokens."
    found = f"{len(dropped):,} of {len(examples):,} examples do not fit in {limit:,} tokens with their answer"
    if len(dropped) == len(examples):
        raise InputError(f"The limit of {limit:,} tokens cuts every answer off. {remedy}")
    if is_context and len(dropped) > MOST_TOO_LONG * len(examples):
        raise InputError(f"{found}, such as {dropped[0].id}. {remedy}")
    targets, lost = ([example.target for example in each] for each in (examples, dropped))
    if label_set(targets) and (labels := Counter(lost).keys() - (Counter(targets) - Counter(lost)).keys()):
        raise InputError(f"{found}, among them all of the label {min(labels)!r}. {remedy}")


def whole_answers(row: Row, limit: int) -> Row:
    """The row up to its last answer that ends within the limit. A cut one would teach the model not to stop.

    A plain text, which is trained from its first token on, is cut.
    """
    targets = (short := truncate(row, limit)).targets
    if short is row or not targets or targets[0] == 1:
        return short
    end, trained = limit, set(row.targets)
    while end in trained:
        end -= 1
    return truncate(row, end)


def truncate(row: Row, limit: int) -> Row:
    if len(row.tokens) <= limit:
        return row
    return replace(row, tokens=row.tokens[:limit], targets=[at for at in row.targets if at < limit])


def mean_logprob(model: LocalModel, demonstration: Demonstration, adapter: str | None = None) -> float:
    """The mean log-probability of the tokens that SFT would train on."""
    template = model.guides_for(adapter).template
    limit = template.context_length
    rows = [truncate(row, limit) for row in demonstration_rows(template, demonstration)]
    if not (rows := [row for row in rows if row.targets]):
        raise Ungraded(f"the model's context of {limit} tokens ends before the answer")
    values = model.policy.logprobs([rows], adapter)
    return float(sum(part.sum() for part in values)) / sum(map(len, values))
