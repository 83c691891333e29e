"""The task's options."""

import codecs
from pathlib import Path

from pydantic import AliasChoices, Field, NonNegativeFloat, PositiveInt, field_validator

from tunewright.data.options import ColumnOptions
from tunewright_tasks.shares import ShareOptions


class DatasetOptions(ColumnOptions, ShareOptions):
    system_prompt: str | None = Field(default=None, validation_alias=AliasChoices("system_prompt", "system"))
    """Opens every conversation, in place of the rows' own."""
    shape: list[str] = []
    """The shape of the answers, such as `labels` or `score`. By default it is found from them. Of several
    names, it is the first that fits."""
    tolerance: NonNegativeFloat | None = None
    """For the shape `score`: how far from its target an answer may be, and still be right."""
    database: Path | None = None
    """For the shape `sql`: an SQLite file. A query is then right if it gives its target's rows."""
    slices: list[str] = []
    """Columns by which the results are also reported."""
    encoding: str | None = None
    """The encoding of a text file, such as `cp1250`. By default it is detected."""
    sheet: str | None = None
    """The sheet of a workbook, where more than one could hold the rows."""
    header: bool | None = None
    """Whether a table's first line names its columns. With false they are column_1, column_2 and so on."""
    class_names: bool = True
    """Whether the model learns the names of a `ClassLabel` column, and not their numbers."""
    many_labels: bool | None = None
    """Whether over 2,000 different short answers that repeat are labels. By default they are, if their
    column's name says so or each has 10 rows on average. Otherwise the command asks."""
    tidy_targets: bool = True
    """Whether labels get composed accents, JSON targets lose needless escapes and white space, their
    schema knows integers and the order of optional keys, and their empty fields earn no reward."""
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
