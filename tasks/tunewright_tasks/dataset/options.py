"""The task's options."""

import codecs

from pydantic import AliasChoices, Field, PositiveInt, field_validator

from tunewright.data.detection import ColumnOptions
from tunewright_tasks.shares import ShareOptions


class DatasetOptions(ColumnOptions, ShareOptions):
    system_prompt: str | None = Field(default=None, validation_alias=AliasChoices("system_prompt", "system"))
    """Opens every conversation, in place of the rows' own."""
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
    tidy_targets: bool = True
    """Whether labels get composed accents, JSON targets lose needless escapes and white space, and their
    schema knows integers and the order of optional keys."""
    reply_cap: PositiveInt | None = None
    """The most tokens that the reply limit gets from the longest target."""

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str | None) -> str | None:
        try:
            "a".encode(name or "utf-8")
        except LookupError:
            raise ValueError("it is no known encoding. Name one such as utf-8, cp1252 or shift_jis") from None
        return name and codecs.lookup(name).name
