"""The word lists of `vocabulary.toml`."""

import tomllib
from functools import cache
from pathlib import Path

from tunewright import Split

TURNS: tuple[Split, ...] = ("train", "train", "train", "validation", "test")


@cache
def listed(name: str) -> list[str]:
    lists = tomllib.loads(Path(__file__).with_name("vocabulary.toml").read_text(encoding="utf-8"))
    return str(lists[name]).split()


def dealt(name: str, split: Split) -> list[str]:
    """A split's share of a list. No word goes to two splits."""
    return [word for index, word in enumerate(listed(name)) if TURNS[index % len(TURNS)] == split]
