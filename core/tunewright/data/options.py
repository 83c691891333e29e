"""The options that say what a file's columns are for."""

from typing import Self

from pydantic import model_validator

from tunewright.base.options import Options

NONE = "none"  # in place of a column


class ColumnOptions(Options):
    """What the user says of a file's columns."""

    layout: str | None = None
    """The tool or convention whose layout the file has, such as `conll`, or `none` to take its rows and cells
    as they stand. By default it is detected."""
    input: list[str] = []
    """The column that the model reads. Several, separated by commas, are shown under their names."""
    target: str | None = None
    """The column that the model should write, or `none` for prompts alone. Several, separated by commas, are
    learned as a JSON object or, if they hold 0 and 1, as a list of labels."""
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
    split_column: str | None = None
    """The column that marks rows as train, validation or test, or `none`. By default it is `split`."""
    unused: list[str] = []
    """Columns that get no role, whatever their names suggest."""
    min_score: float = 0.7
    """Of scored rows, only those at or above this are used."""
    strict: bool = True
    """Stop at what is in doubt: a column that may belong in the prompt, scores outside 0 to 1, or a cell such
    as `#N/A`. With false, these are taken as they stand, and so are chat templates and calls within text."""

    @property
    def targets(self) -> list[str]:
        """The columns that `target` lists."""
        return [name.strip() for name in (self.target or "").split(",") if name.strip() not in ("", NONE)]

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.text and (self.input or self.target):
            raise ValueError("give text, or input and target, not both")
        if self.target in self.input or set(self.targets) & set(self.input):
            raise ValueError("the target cannot be an input too")
        if both := {*self.input, self.target, self.text} & set(self.unused):
            raise ValueError(f"the column {both.pop()} cannot be used and unused")
        return self
