"""The shapes of answers that no constraint can hold: `answer`, `code` and `text`."""

import re
from collections.abc import Mapping
from typing import Any

from tunewright import Score
from tunewright.base.final_answer import final_answer, marked_answer
from tunewright.base.labels import MOST_LABEL_WORDS
from tunewright.base.numbers import read_number
from tunewright.base.text import count_words, split_thought
from tunewright.dataset import Match, Shape, Targets
from tunewright.play.json_values import json_fields
from tunewright_tasks.dataset import answers
from tunewright_tasks.dataset.answers import ROWS_THAT_SHOW_THE_KIND, mostly
from tunewright_tasks.dataset.shapes.label import repeated_answers

CODE_SIGN = re.compile(
    r"[={}|\\]|\w[(\[]|\(\)|^--?[a-z]|</|&&|^[<>+*]$|^<>$|\(\w*:\w|^[a-z]\d?\.[a-z_]{2,},?$"
)
BLOCK = re.compile(r"^```[^\n`]*\n(.*?)\n```", re.DOTALL | re.MULTILINE)  # an indented one is in a docstring
CODE_TOKEN = re.compile(r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|[-\w./]+|\S""")


class Answer(Shape):
    name, precedence = "answer", 40
    rivals = ("commonest",)
    stratified, terse = True, False

    @property
    def reward(self) -> str:  # type: ignore[override]
        return str(self.learned.get("reward", "final-number"))

    @classmethod
    def recognize(cls, targets: Targets) -> Match | None:
        if repeated_answers(targets) and not answers.is_answer_column(targets.column):
            return None
        if answers.is_math(texts := _texts(targets)):
            return Match("they are formulas, or end on one")
        numbers = mostly([read_number(marked_answer(text) or text) is not None for text in texts])
        return Match("they are numbers, or end on one") if numbers else None

    def fit(self, targets: Targets) -> None:
        self.learned["reward"] = "math" if answers.is_math(_texts(targets)) else "final-number"
        self.learned["mark"] = answers.decimal_mark(targets.values)

    def fits(self, reply: str) -> bool:
        return final_answer(split_thought(reply)[1], whole=True) is not None

    def reward_options(self, name: str) -> Mapping[str, Any]:
        return {"decimal_mark": self.learned.get("mark", ".")} if name in ("final-number", "math") else {}


class Code(Shape):
    """One changed sign breaks a program, so only spacing is free. To run it instead, write a reward."""

    name, precedence = "code", 10

    @classmethod
    def recognize(cls, targets: Targets) -> Match | None:
        if mostly([text.startswith("[") and json_fields(text) is not None for text in _texts(targets)]):
            return Match("they are JSON lists")
        if not mostly(list(map(_is_code, texts := _texts(targets))), 0.8):
            return None
        # Where the code is only quoted, as in a review, the words around it are the answer.
        quoted = [
            _code(str(text)) in asked for text, asked in zip(targets.values, targets.inputs, strict=False)
        ]
        is_little = 5 * sum(len(_code(text)) for text in texts) < sum(map(len, texts))
        return Match("they hold code", False) if is_little or mostly(quoted, 0.5) else Match("they are code")

    def grade_text(self, reply: str, target: str) -> Score:
        ours, theirs = (json_fields(code) or _tokens(code) for code in map(_code, (reply, target)))
        right = ours == theirs
        return Score(right, {"accuracy": right}, "" if right else f"The right answer is: {target}")


def _code(text: str) -> str:
    """A text's fenced blocks without the prose around them, or all of it if it has none."""
    return "\n".join(BLOCK.findall(text)) or text


def _is_code(text: str) -> bool:
    """Whether a text has a fenced block, or many of its words have signs that prose lacks."""
    words = text.split()
    return _code(text) != text or 4 * sum(bool(CODE_SIGN.search(word)) for word in words) > len(words)


def _tokens(code: str) -> list[tuple[int, list[str]]]:
    """Each line's depth of indentation and its tokens."""
    lines = [line.expandtabs() for line in code.splitlines() if line.strip()]
    indents = [len(line) - len(line.lstrip()) for line in lines]
    depths = sorted(set(indents))
    return [(depths.index(n), CODE_TOKEN.findall(line)) for n, line in zip(indents, lines, strict=True)]


class Text(Shape):
    """Short answers are right or wrong. Longer ones are graded by the overlap of their words."""

    name, precedence, reward = "text", 0, "f1"
    rivals = ("nearest",)
    stratified = True
    _unordered = False

    @classmethod
    def recognize(cls, targets: Targets) -> Match | None:
        return Match("no other fits them")

    def fit(self, targets: Targets) -> None:
        sample = targets.sample(ROWS_THAT_SHOW_THE_KIND).values
        self._unordered = answers.are_label_sets(sample)
        short = [answers.is_short(text) and count_words(text) <= MOST_LABEL_WORDS for text in sample]
        exact = self._unordered or mostly(short) or mostly([isinstance(t, list) for t in targets.values])
        self.reward, self.metric = ("exact", "accuracy") if exact else ("f1", "f1")

    def reward_options(self, name: str) -> Mapping[str, Any]:
        return {"unordered": self._unordered} if name == "exact" else {}


def _texts(targets: Targets) -> list[str]:
    sample = targets.sample(ROWS_THAT_SHOW_THE_KIND).values
    return [target if isinstance(target, str) else "" for target in sample]
