"""How an earlier run split its rows, which later runs and evaluations keep to."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from tunewright.base.episodes import Example, Split
from tunewright.base.text import short_hash

TEST_SHARE, VALIDATION_SHARE = 0.1, 0.05


@dataclass(frozen=True)
class EarlierSplit:
    """The side of each row that a run had. Runs of the first release know only the rows they trained on."""

    run: str
    sides: Mapping[str, Split] = field(default_factory=dict, repr=False)  # by `row_key`
    trained_rows: frozenset[str] = field(default=frozenset(), repr=False)  # where `sides` is unknown
    data_hashes: frozenset[str] = frozenset()  # of the files that those rows came from
    grows: bool = False  # whether rows added since are held out too, as in a new run
    learned: bool = True  # whether the weights in use have learned from its training rows

    def side_of(self, example: Example) -> Split | None:
        """The side that the run gave a row, if it had the row."""
        return self.sides.get(example.exact_key()) or self.sides.get(row_key(example)) if self.sides else None


def row_key(example: Example) -> str:
    """What a row is known by, wherever in a file it stands and whatever its system prompt."""
    return short_hash(example.prompt_key())


def row_keys(examples: Iterable[Example]) -> list[str]:
    """What a split's record holds of one side. Rows may differ in their system prompts alone."""
    return sorted({key for example in examples for key in (example.exact_key(), row_key(example))})
