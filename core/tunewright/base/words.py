"""The words of a text in any script, with or without spaces between them."""

import math

import regex

from tunewright.base.text import fold_text

# Scripts without spaces, with the usual number of characters in a word.
HAN, KANA = r"\p{Han}", r"\p{Hiragana}\p{Katakana}ー"
ALPHABETS = r"\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
WORD_LENGTHS = {
    regex.compile(rf"[{script}]"): size for script, size in ((HAN, 1.5), (KANA, 3), (ALPHABETS, 4))
}
UNSPACED = HAN + KANA + ALPHABETS
UNSPACED_RUN = regex.compile(rf"\p{{P}}*+[{UNSPACED}][{UNSPACED}\p{{P}}]*")
WORD = regex.compile(rf"([[{ALPHABETS}]&&\w]+)|[{HAN}{KANA}]|[\w--[{UNSPACED}]]+", regex.VERSION1)


def split_words(text: str) -> list[str]:
    """The folded words of a text, for measuring how far two texts overlap.

    In Chinese and Japanese each character counts as a word. Thai, Lao, Khmer and Burmese have few letters,
    which any two sentences share, so there each two neighbouring letters do.
    """
    words = []
    for found in WORD.finditer(fold_text(text)):
        letters = regex.findall(r"\X", found[1]) if found[1] else []
        words += [a + b for a, b in zip(letters, letters[1:], strict=False)] or [found[0]]
    return words


def count_words(text: str) -> int:
    """How many words a text has. For scripts without spaces it is an estimate from the characters."""
    if text.isascii():
        return len(text.split())
    estimate = sum(len(script.findall(text)) / size for script, size in WORD_LENGTHS.items())
    return len(UNSPACED_RUN.sub(" ", text).split()) + math.ceil(estimate)
