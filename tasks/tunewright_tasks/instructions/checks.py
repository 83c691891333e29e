"""The kinds of instruction, and a rough test for an English sentence, so that word salad earns nothing."""

import re
import tomllib
from collections.abc import Callable
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from tunewright import Split

TURNS: tuple[Split, ...] = ("train", "train", "train", "validation", "test")

FEWEST_WORDS = 4
WORD = r"[A-Za-z]+(?:['-][A-Za-z]+)?"
ONE_SENTENCE = re.compile(rf"{WORD}(?:,? {WORD})*[.!?]")
# Over the letters that `_word_class` gives.
SUBJECT_AND_VERB = re.compile(r"(?:P|D[WSV]{1,3}(?:LD?[WSV]{1,3})?)A?[VXS]|C")
BROKEN_PHRASE = re.compile(r"D[DLPXC]|[DLX]$|LX|PP|XXX|LLL|[WS]{5}")
CLASSES = {
    "determiners": "D",
    "pronouns": "P",
    "auxiliaries": "X",
    "links": "L",
    "adverbs": "A",
    "verbs": "V",
}


@cache
def listed(name: str) -> list[str]:
    lists = tomllib.loads(Path(__file__).with_name("vocabulary.toml").read_text(encoding="utf-8"))
    return str(lists[name]).split()


def dealt(name: str, split: Split) -> list[str]:
    """A split's share of a list. No word goes to two splits."""
    return [word for index, word in enumerate(listed(name)) if TURNS[index % len(TURNS)] == split]


def words_of(text: str) -> list[str]:
    return re.findall(WORD, text.lower())


def find_fault(reply: str, noun: str) -> str | None:
    """Why the reply is no sentence of the model's own, or None if it passes for one."""
    words = words_of(reply)
    classes = "".join(map(_word_class, words))
    if classes.endswith("VL") and words[-1] in listed("particles"):  # as in "A storm rolled in."
        classes = f"{classes[:-1]}A"
    content = [word for word, kind in zip(words, classes, strict=True) if kind in "WSVA"]
    if not ONE_SENTENCE.fullmatch(reply):
        return "it is not one sentence of plain words"
    if set(words) & set(listed("prompt_words")):
        return "it talks about the instructions"
    if len(words) < FEWEST_WORDS:
        return f"it has fewer than {FEWEST_WORDS} words"
    if len(set(content)) < len(content) or any(first == second for first, second in pairwise(words)):
        return "it repeats a word"
    if not SUBJECT_AND_VERB.search(classes):
        return "it has no subject with a verb"
    if BROKEN_PHRASE.search(classes):
        return "its words are out of order"
    if noun in words and not re.search(r"D[WSVA]{0,2}$", classes[: words.index(noun)]):
        return f'"{noun}" has no article'
    return None


def _word_class(word: str) -> str:
    """S may be a verb or a plural, C is a contraction such as "I'm", and W is any other word."""
    if listing := next((name for name in CLASSES if word in listed(name)), None):
        return CLASSES[listing]
    if "'" in word and word.partition("'")[0] in listed("pronouns"):
        return "C"
    endings = {"n't": "X", "ed": "V", "ly": "A", "ss": "W", "s": "S"}
    return next((kind for ending, kind in endings.items() if word.endswith(ending)), "W")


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
