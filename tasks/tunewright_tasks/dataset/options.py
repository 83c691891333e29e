"""The task's options."""

import codecs
from typing import Self

from pydantic import AliasChoices, Field, PositiveInt, field_validator, model_validator

from tunewright_tasks.shares import ShareOptions


class DatasetOptions(ShareOptions):
    input: list[str] = []
    """The column that the model reads. Several, separated by commas, are shown under their names."""
    target: str | None = None
    """The column that the model should write, or `none` for prompts alone."""
    text: str | None = None
    """A column of plain text to learn whole, with no prompt."""
    rejected: str | None = None
    """The column of worse replies, which makes each row a pair for DPO."""
    reasoning: str | None = None
    """A column that the model learns to write before the target, between `<think>` tags."""
    choices: list[str] = []
    """The column that lists the options of a multiple-choice question, or one column for each option."""
    system_column: str | None = None
    """The column that holds each row's system prompt, if it is not called `system`."""
    score: str | None = None
    """The column that picks the rows to learn from: a number, or a mark such as true or false."""
    group: list[str] = []
    """The columns whose ids keep rows in one split, or `none` to relate only repeated prompts. By default
    they are those that name a conversation, thread, ticket or customer."""
    unused: list[str] = []
    """Columns that get no role, whatever their names suggest."""
    system_prompt: str | None = Field(default=None, validation_alias=AliasChoices("system_prompt", "system"))
    """Opens every conversation, in place of the rows' own."""
    min_score: float = 0.7
    """Of scored rows, only those at or above this are used."""
    slices: list[str] = []
    """Columns by which the results are also reported."""
    encoding: str | None = None
    """The encoding of a text file, such as `cp1250`. By default it is detected."""
    sheet: str | None = None
    """The sheet of a workbook, where more than one could hold the rows."""
    class_names: bool = True
    """Whether the model learns the names of a `ClassLabel` column, and not their numbers."""
    many_labels: bool | None = None
    """Whether over 2,000 different short answers that repeat are labels. By default they are, if their
    column's name says so or each has 10 rows on average. Otherwise the command asks."""
    tidy_json: bool = True
    """Whether JSON targets are learned without needless escapes and white space, and their schema knows
    integers and the order of optional keys."""
    reply_cap: PositiveInt | None = None
    """The most tokens that the reply limit gets from the longest target."""
    strict: bool = True
    """Stop at what is in doubt: a column that may belong in the prompt, scores outside 0 to 1, or a cell such
    as `#N/A`. With false, these are taken as they stand, and so are chat templates and calls within text."""

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str | None) -> str | None:
        try:
            "a".encode(name or "utf-8")
        except LookupError:
            raise ValueError("it is no known encoding. Name one such as utf-8, cp1252 or shift_jis") from None
        return name and codecs.lookup(name).name

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.text and (self.input or self.target):
            raise ValueError("give text, or input and target, not both")
        if self.target in self.input:
            raise ValueError("the target cannot be an input too")
        if both := {*self.input, self.target, self.text} & set(self.unused):
            raise ValueError(f"the column {both.pop()} cannot be used and unused")
        return self
