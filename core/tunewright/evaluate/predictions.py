"""`--predictions`: another system's answers, read from a file, as a rival."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from tunewright.base.episodes import Example
from tunewright.base.errors import InputError, Ungraded
from tunewright.base.text import as_text, fold_text, fold_value
from tunewright.chat.encoder import prompt_text
from tunewright.data.reader import read_rows
from tunewright.data.rows import fold_name
from tunewright.evaluate.rival import TextClassifier, answered
from tunewright.play.task import Task

ANSWER_COLUMNS = ("prediction", "predicted", "pred", "predicted_label")
OTHER_ANSWER_COLUMNS = ("completion", "response", "reply", "output", "answer", "label")
Rows = Sequence[Mapping[str, Any]]


class Predictions(TextClassifier):
    """Gives the file's answer to each prompt that it has one for."""

    def __init__(self, source: str, task: Task, examples: Sequence[Example]) -> None:
        """`examples` are the whole split. Rows are matched to them by id, by input, or else in order."""
        rows: Rows = list(read_rows(source, lambda row, _: row))
        matched, key = _match(source, rows, examples)
        column = _answer_column(source, rows, key)
        # A bare label stands for the task's reply with that label, which may have a wrapper.
        replies = {fold_value(example.target): reply for example, reply in answered(task, examples)}
        self.answers = {
            prompt_text(example.messages): replies.get(fold_text(as_text(said)), as_text(said))
            for example, row in zip(examples, matched, strict=True)
            if row is not None and (said := row.get(column)) is not None
        }

    def covers(self, example: Example) -> bool:
        return prompt_text(example.messages) in self.answers

    def predict(self, text: str) -> str:
        if text not in self.answers:
            raise Ungraded("the file of predictions has no answer to it")
        return self.answers[text]


def _match(source: str, rows: Rows, examples: Sequence[Example]) -> tuple[list[Any], Collection[str]]:
    """Each example's row, if it has one, and the columns that tell."""
    columns = list(dict.fromkeys(name for row in rows[:100] for name in row))
    inputs = [name for name in columns if fold_name(name) not in ANSWER_COLUMNS + OTHER_ANSWER_COLUMNS]
    shared = [n for n in inputs if n in examples[0].row and any(e.row.get(n) != e.target for e in examples)]
    ways: list[tuple[list[str], list[Any]]] = [
        (shared, [[e.row.get(name) for name in shared] for e in examples])
    ]
    for name in inputs:
        ways.append(([name], [[example.id] for example in examples]))
        ways.append(([name], [[prompt_text(example.messages[-1:])] for example in examples]))
    best: tuple[list[Any], Collection[str]] = [None] * len(examples), ()
    for names, values in ways:
        keys = [_key(each) for each in values]
        # Columns that many different prompts have in common cannot tell them apart.
        if names and len(set(keys)) >= len({example.prompt_key() for example in examples}):
            by_key = {_key([row.get(name) for name in names]): row for row in rows}
            found = [by_key.get(key) for key in keys]
            best = (found, names) if found.count(None) < best[0].count(None) else best
    if any(best[0]):
        return best
    if len(columns) == 1 and len(rows) == len(examples):
        return list(rows), ()
    raise InputError(
        f"No row of {source} matches an evaluation example. Give each row the example's input and a "
        f"`prediction`, or give that column alone, with one row for each of the {len(examples):,} examples."
    )


def _key(values: Iterable[Any]) -> tuple[str, ...]:
    return tuple(fold_text(as_text(value)) for value in values)


def _answer_column(source: str, rows: Rows, keys: Collection[str]) -> str:
    columns = [name for name in dict.fromkeys(name for row in rows[:100] for name in row) if name not in keys]
    for found in ([name for name in columns if fold_name(name) in ANSWER_COLUMNS], columns):
        if len(found) == 1:
            return found[0]
    raise InputError(
        f"It is unclear which column of {source} holds the answers: {', '.join(columns) or 'none is left'}. "
        "Call that column `prediction`."
    )
