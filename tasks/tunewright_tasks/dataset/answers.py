"""Tests of answers that several shapes share, and whether a reward can grade a file's targets."""

import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from functools import cache
from typing import Any

from tunewright import Example, Ungraded
from tunewright.base.final_answer import final_answer, is_formula, marked_answer
from tunewright.base.labels import MOST_LABEL_WORDS
from tunewright.base.numbers import DecimalMark, find_decimal_mark, read_number
from tunewright.base.seeds import seeded_sample
from tunewright.base.text import LIST_SEPARATORS, count_words, fold_items, fold_text
from tunewright.play.rewards import TargetReward

SEPARATOR = re.compile(f"[{LIST_SEPARATORS}]")
LONGEST_LIST = 400  # characters
MOST_GRADES = 20  # more distinct numbers than these are quantities, unless they count up as class ids do
ROWS_THAT_SHOW_THE_KIND = 2000
MOST_COUNTED = 50_000  # different answers
NEAR_ONE = 0.9
ROWS_FOR_A_CONSTANT = 300


def is_short(target: Any) -> bool:
    """Whether a target may be a label. This decides how a file is split, so it counts by spaces alone."""
    return isinstance(target, str) and len(target) <= 80 and len(target.split()) <= MOST_LABEL_WORDS


def mostly(flags: Sequence[object], share: float = 0.95) -> bool:
    return bool(flags) and sum(map(bool, flags)) >= share * len(flags)


def is_answer_column(name: str) -> bool:
    """Whether the numbers in a column of this name are right or wrong, and not near or far."""
    return bool(re.search("answer|solution|ground_truth", name))


def count_labels(targets: Iterable[Any]) -> Counter[str]:
    """The rows of each label, under its commonest spelling. Empty unless the targets repeat as labels do."""
    counts: Counter[str] = Counter()
    for target in targets:
        if not isinstance(target, str) or len(counts) > MOST_COUNTED:
            return Counter()
        counts[target.strip()] += 1
    spellings: dict[str, str] = {}
    labels: Counter[str] = Counter()
    for spelling, rows in counts.most_common():
        labels[spellings.setdefault(fold_text(spelling), spelling)] += rows
    return labels if len(labels) <= counts.total() * 2 / 3 else Counter()


def are_labels(spellings: Collection[str]) -> bool:
    """Whether short answers that repeat are names of classes, and not sentences, quantities or formulas."""
    if (
        sum(is_short(text) and count_words(text) > MOST_LABEL_WORDS for text in spellings)
        > len(spellings) / 2
    ):
        return False
    mark = find_decimal_mark(spellings)
    numbers = [number for text in spellings if (number := read_number(text, mark)) is not None]
    if len(numbers) == len(spellings):
        numbered = all(n == n.to_integral() for n in numbers) and max(numbers) - min(numbers) < 2 * len(
            numbers
        )
        return numbered or len(numbers) <= MOST_GRADES
    return not is_math(spellings)


def are_label_sets(targets: Iterable[Any]) -> bool:
    """Whether the targets each list some of a few labels, so that their order says nothing.

    Rankings and sorted lists differ in that none has a single item, and sequences in that items repeat.
    """
    texts = {target if isinstance(target, str) else json.dumps(target) for target in targets}
    if not any(SEPARATOR.search(text) for text in texts) or any("{" in text for text in texts):
        return False
    if find_decimal_mark(texts) == "," or not mostly([len(text) <= LONGEST_LIST for text in texts]):
        return False
    lists = [fold_items(text) for text in texts]
    alone = {items[0] for items in lists if len(items) == 1}
    listed = [item for items in lists if len(items) > 1 for item in items]
    if not (alone and listed and mostly([len(set(items)) == len(items) for items in lists])):
        return False
    if all(text.startswith("[") for text in texts):
        return len(alone.union(listed)) <= (len(alone) + len(listed)) * 2 / 3
    return sum(item in alone for item in listed) >= len(listed) / 2


def decimal_mark(targets: Iterable[Any]) -> DecimalMark:
    """The decimal mark that the targets' final numbers use."""
    texts = seeded_sample([t for t in targets if isinstance(t, str)], ROWS_THAT_SHOW_THE_KIND, 0)
    return find_decimal_mark(final_answer(text) or "" for text in texts)


def is_math(texts: Collection[str]) -> bool:
    """Whether nearly all are boxed answers, numbers or formulas, and more than a few are in LaTeX."""
    answers = [marked_answer(text) or (text if is_formula(text) else "") for text in texts]
    latex = sum(bool(re.search(r"\\[a-z]{2}|\^|√", a)) and read_number(a) is None for a in answers)
    boxed = sum("\\boxed" in text and read_number(a) is None for text, a in zip(texts, answers, strict=True))
    return sum(map(bool, answers)) >= 0.8 * len(texts) and max(latex, boxed) > 0.02 * len(texts)


def reply_limit(targets: Sequence[Any]) -> int:
    """Room for the longest target, as no tokenizer needs more than a token a byte. Calls have a wrapper."""
    sizes = (len(t.encode()) + 8 if isinstance(t, str) else len(json.dumps(t)) + 64 for t in targets)
    return max(sizes)


def unmatchable(reward: TargetReward, examples: Sequence[Example]) -> dict[str, str]:
    """By id, the examples whose targets do not score 1 against themselves, so that no reply can, and why."""

    @cache
    def fault(text: str) -> str | None:
        try:
            score = reward.grade_text(text, text)
        except Ungraded as error:
            return str(error)
        return None if score.value == 1 else score.error or "it does not match itself"

    return {
        e.id: why for e in examples if e.target is not None and (why := fault(reward.target_text(e.target)))
    }


def constant_warning(name: str, reward: TargetReward, examples: Sequence[Example]) -> str | None:
    """A warning of one reply that matches nearly all targets."""
    targets = [example.target for example in examples if example.target is not None]
    sample = list(map(reward.target_text, seeded_sample(targets, ROWS_FOR_A_CONSTANT, 0)))
    for reply, _ in Counter(sample).most_common(2) if len(sample) > 1 else ():
        if (mean := _mean_if_near_one(reward, reply, sample)) is not None:
            shown = reply if len(reply) <= 60 else f"{reply[:60]}..."
            return (
                f"With the reward '{name}', always replying {shown!r} scores about {mean:.2f}, so a high "
                "score shows little. Add rows with other answers, or pick a --reward that tells them apart."
            )
    return None


def _mean_if_near_one(reward: TargetReward, reply: str, targets: Sequence[str]) -> float | None:
    lost = 0.0
    for target, count in Counter(targets).items():
        lost += count * (1 - _value(reward, reply, target))
        if lost > (1 - NEAR_ONE) * len(targets) + 1e-9:
            return None
    return 1 - lost / len(targets)


def _value(reward: TargetReward, reply: str, target: str) -> float:
    try:
        return reward.grade_text(reply, target).value or 0.0
    except Ungraded:
        return 0.0
