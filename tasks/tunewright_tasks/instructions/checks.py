"""The kinds of instruction: how each is worded, and how a reply is checked against it."""

from collections.abc import Callable
from typing import Any, NamedTuple

from tunewright_tasks.instructions.sentences import words_of


class Check(NamedTuple):
    wording: Callable[[Any], str]
    passes: Callable[[str, Any], bool]


def _has_length(reply: str, limit: tuple[str, int]) -> bool:
    side, count = limit
    return len(words_of(reply)) <= count if side == "at most" else len(words_of(reply)) >= count


def _has_case(reply: str, case: str) -> bool:
    return reply.islower() if case == "lower" else reply[:1].isupper() and not reply.isupper()


CASES = {"lower": "Write it all in lower case.", "sentence": "Start it with a capital letter."}
ENDINGS = {"!": "an exclamation mark", ".": "a full stop"}
CHECKS = {
    "use": Check('Use the word "{}".'.format, lambda reply, word: word in words_of(reply)),
    "avoid": Check('Do not use the word "{}".'.format, lambda reply, word: word not in words_of(reply)),
    "first": Check('Begin with "{}".'.format, lambda reply, word: words_of(reply)[:1] == [word.lower()]),
    "length": Check(lambda limit: "Keep it to {} {} words.".format(*limit), _has_length),
    "case": Check(CASES.__getitem__, _has_case),
    "ending": Check(lambda mark: f"End with {ENDINGS[mark]}.", str.endswith),
}
