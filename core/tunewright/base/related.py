"""Groups of related rows: the unit of a split, of the statistics, of calibration and of `trained_on`.

Rows are related when they ask the same but for letter case, spacing and punctuation, when one chat is the
start of another, or when they share an id. A model that has learned one knows too much about the others.
"""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from collections.abc import Set as AbstractSet
from dataclasses import dataclass
from functools import lru_cache

from tunewright.base.episodes import Example
from tunewright.base.text import fold_text, fold_value, short_hash

SAME_PROMPT = "the same prompt but for case, spacing or punctuation"
SAME_CHAT = "one chat that is the start of another"
SPEAKER_LINE = re.compile(r"\n(?=\w[\w ]{0,20}:)")  # begins a turn of a chat that is written as one text
# A number after an operator or after another number: 2-1.5 is not 215.
MARKED_NUMBER = re.compile(r"[-+*/^=<>., ](?<!\D[., ]) ?\d+")
START = "<"  # before a key that only a whole prompt can match
MOST_VARIANTS = 20
USUAL_ANSWER_SHARE = 0.9


@dataclass(frozen=True)
class Groups:
    """The places of each group's rows, and how many rows were joined to others for each reason."""

    members: list[list[int]]
    reasons: Counter[str]

    def __str__(self) -> str:
        reasons = "; ".join(f"{reason} ({count:,})" for reason, count in self.reasons.most_common())
        return f"{sum(map(len, self.members)):,} rows form {len(self.members):,} groups, by {reasons}"


def find_groups(examples: Sequence[Example]) -> Groups:
    """Group the examples. Two that are related to a third are in one group."""
    parent = list(range(len(examples)))

    def root(at: int) -> int:
        while parent[at] != at:
            parent[at] = parent[parent[at]]
            at = parent[at]
        return at

    first: dict[str, int] = {}
    reasons: Counter[str] = Counter()
    for at, key, reason in _keys(examples):
        if reason and (other := first.setdefault(key, at)) != at and root(other) != root(at):
            parent[root(at)] = root(other)
            reasons[reason] += 1
    members = defaultdict(list)
    for at in range(len(examples)):
        members[root(at)].append(at)
    return Groups(list(members.values()), reasons)


def group_rows(examples: Sequence[Example]) -> list[str]:
    """The name of each example's group."""
    names = {at: str(group[0]) for group in find_groups(examples).members for at in group}
    return [names[at] for at in range(len(examples))]


def related_keys(examples: Sequence[Example]) -> frozenset[str]:
    """Hashes by which `is_related` knows these examples' relatives, in any file."""
    counters = _row_counters(examples)
    keys = {key for _, key, reason in _keys(examples) if reason not in counters}
    return frozenset(keys.union(example.exact_key() for example in examples if not _stands_apart(example)))


def is_related(example: Example, keys: AbstractSet[str]) -> bool:
    """Whether the example is one of those that gave these `related_keys`, or a relative of one."""
    probes = [key for key, _ in _ids(example)]
    if not _stands_apart(example):
        probes += [example.exact_key()]
    probes += [short_hash(example.prompt_key()), example.fingerprint()]  # all that older adapters have
    for with_system in (False, True) if example.group_ids is not None else ():
        starts = _starts(example, with_system)
        probes += [*starts, START + starts[-1]]
    return not keys.isdisjoint(probes)


def related_rows(examples: Sequence[Example], keys: AbstractSet[str]) -> list[bool]:
    """As `is_related`, for each example's whole group: older adapters have no keys for their relatives."""
    groups = group_rows(examples)
    found = {group for group, example in zip(groups, examples, strict=True) if is_related(example, keys)}
    return [group in found for group in groups]


def _keys(examples: Sequence[Example]) -> Iterator[tuple[int, str, str | None]]:
    """A row's place, one of its keys, and why the rows with that key are related. None relates nothing."""
    places = [at for at, example in enumerate(examples) if example.group_ids is not None]
    most = min(MOST_VARIANTS, max(3, len(places) // 10))
    for with_system in (False, True):
        chains = {at: _starts(examples[at], with_system) for at in places}
        vague = _vague_keys(examples, chains, most)
        yield from _prompt_keys(chains, vague, most)
        places = [at for at, starts in chains.items() if not vague.isdisjoint(starts)] if vague else []
    for at in places:
        yield at, examples[at].exact_key(), SAME_PROMPT
    for at, example in enumerate(examples):
        if example.group_ids is None and example.cluster is None:
            yield at, example.exact_key(), "the same prompt"
        for key, reason in _ids(example):
            yield at, key, reason


def _prompt_keys(
    chains: Mapping[int, list[str]], vague: Container[str], most: int
) -> Iterator[tuple[int, str, str | None]]:
    """An opening such as "Hello" starts many chats, and relates none of them."""
    prompts = {starts[-1]: starts for starts in chains.values()}
    continued = {key for starts in prompts.values() for key in starts[:-1]}
    chats = Counter(key for last, starts in prompts.items() if last not in continued for key in starts[:-1])
    for at, starts in chains.items():
        if (last := starts[-1]) not in vague:
            yield at, START + last if chats[last] > most else last, SAME_PROMPT
    for at, starts in chains.items():
        for key in starts[:-1]:
            if chats[key] <= most and key not in vague:
                yield (at, key, SAME_CHAT) if key in prompts else (at, START + key, None)


def _vague_keys(examples: Sequence[Example], chains: Mapping[int, list[str]], most: int) -> set[str]:
    """Keys of many different prompts with different answers.

    What such a key leaves out is the question itself: a system prompt that holds the input, or the brackets
    that are to be matched.
    """
    counts = Counter(starts[-1] for starts in chains.values())
    answers: dict[str, dict[str, str]] = defaultdict(dict)
    for at, starts in chains.items():
        if counts[starts[-1]] > most:
            answers[starts[-1]][examples[at].exact_key()] = fold_value(examples[at].target)
    return {
        key
        for key, given in answers.items()
        if len(given) > most and max(Counter(given.values()).values()) < USUAL_ANSWER_SHARE * len(given)
    }


class _Letters(dict[int, int | None]):
    """A table for `str.translate` that drops punctuation, symbols and spaces."""

    def __missing__(self, code: int) -> int | None:
        self[code] = code if unicodedata.category(chr(code))[0] in "LMN" else None
        return self[code]


LETTERS = _Letters()


def _starts(example: Example, with_system: bool) -> list[str]:
    """A key for the prompt up to each of its turns. The last is for all of it."""
    keys = [short_hash(example.system_text()) if with_system else ""]
    for said in example.asked() or [example.fingerprint()]:
        keys += _turn_keys(keys[-1], said if isinstance(said, str) else fold_value(said))
    return keys[1:]


@lru_cache(maxsize=256)  # the next row of a log repeats these turns
def _turn_keys(key: str, said: str) -> tuple[str, ...]:
    keys = []
    for text in map(fold_text, SPEAKER_LINE.split(said) if "\n" in said else [said]):
        numbers = [number.lstrip(".,").replace(" ", "") for number in MARKED_NUMBER.findall(text)]
        key = short_hash(" ".join([key, text.translate(LETTERS) or text, *numbers]))
        keys.append(key)
    return tuple(keys)


def _ids(example: Example) -> Iterator[tuple[str, str]]:
    if example.cluster is not None:
        yield short_hash(f"\0cluster {example.cluster}"), "the same problem"
    for column, value in (example.group_ids or {}).items():
        yield short_hash(f"\0{column.translate(LETTERS)} {value}"), f"the same {column}"


def _stands_apart(example: Example) -> bool:
    return example.group_ids is None and example.cluster is not None


def _row_counters(examples: Sequence[Example]) -> set[str]:
    """The reasons of the ids that only number a file's rows. Another file has the same numbers by chance."""
    numbers = defaultdict(list)
    for example in examples:
        for column, value in (example.group_ids or {}).items():
            numbers[column].append(int(re.sub("[^0-9]", "", value)[-18:] or 0))
    return {
        f"the same {column}"
        for column, found in numbers.items()
        if len(set(found)) == len(found) and max(found) - min(found) < 2 * len(found)
    }
