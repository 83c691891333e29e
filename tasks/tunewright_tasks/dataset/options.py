"""The task's options."""

from typing import Self

from pydantic import AliasChoices, Field, model_validator

from tunewright_tasks.shares import ShareOptions


class DatasetOptions(ShareOptions):
    input: list[str] = []
    """The column that the model reads. Several, separated by commas, are shown under their names."""
    target: str | None = None
    """The column that the model should write, or `none` for prompts alone."""
    text: str | None = None
    """A column of plain text to learn whole, with no prompt."""
    system_prompt: str | None = Field(default=None, validation_alias=AliasChoices("system_prompt", "system"))
    """Opens every conversation, in place of the rows' own."""
    min_score: float = 0.7
    """Of scored rows, only those at or above this are used."""
    slices: list[str] = []
    """Columns by which the results are also reported."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.text and (self.input or self.target):
            raise ValueError("give text, or input and target, not both")
        if self.target in self.input:
            raise ValueError("the target cannot be an input too")
        return self
