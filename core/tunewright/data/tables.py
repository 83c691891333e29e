"""What CSV files and spreadsheets share: finding the header, and making a row of each line below it."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from tunewright.data.columns import FAMILIAR
from tunewright.data.rows import BadRow, Rows, TableRow, Unreadable, fold_name

SAMPLE_ROWS = 200
TITLE_ROWS = 20  # how far down the header may be

Cells = tuple[int, list[str] | BadRow]  # with their line


@dataclass(frozen=True, order=True)
class Header:
    """The line that names a table's columns. Of two candidates, the greater is the likelier."""

    familiar: bool = False
    several_columns: bool = False
    agreement: float = 0  # the share of rows that are as wide
    line: int = field(default=0, compare=False)
    unnamed: int = field(default=0, compare=False)  # last columns that every row fills


def find_header(sample: Iterable[Cells]) -> Header:
    rows = [(line, _names(cells)) for line, cells in sample if isinstance(cells, list)]
    filled = [(line, names) for line, names in rows if names]
    if not filled:
        return Header()
    top = [(line, names) for line, names in filled[:TITLE_ROWS] if not names[0].startswith("#") or names[1:]]
    widths = Counter(len(names) for _, names in filled)
    width = max(widths, key=lambda width: (widths[width], width))
    after_blank = {line + 1 for line, names in rows if not names}
    wide = [(line, names) for line, names in top if len(names) >= width and sum(map(bool, names)) > 1]
    # A row of data may hold one familiar word, so further down one is not enough to make a header.
    familiar = [
        (line, names)
        for line, names in top
        if (known := len(FAMILIAR.intersection(names)))
        and (known > 1 or (line, names) in wide[:1] or (line in after_blank and len(names) >= width))
    ]
    lone = [(line, names) for line, names in top[:1] if len(names) == 1 and names[0] in FAMILIAR]
    if top and len(top[0][1]) > 1 and FAMILIAR.intersection(top[0][1]):
        familiar.insert(0, top[0])
    line, names = (familiar or lone or (wide if width > 1 else []) or top or filled)[0]
    unnamed = max(width - len(names), 0) if widths[len(names)] == 1 and widths[width] > 1 else 0
    return Header(bool(familiar or lone), len(names) > 1, widths[len(names)] / len(filled), line, unnamed)


def table_rows(records: Iterable[Cells], header: Header, note: Callable[[str], None]) -> Rows:
    names: list[str] = []
    written: list[str] = []
    title = ""
    for line, cells in records:
        if line > header.line:
            if isinstance(cells, BadRow):
                yield line, cells
            elif any(cells):
                yield line, _row(names, written, cells)
        elif line < header.line:
            title = title or ("" if isinstance(cells, BadRow) else " ".join(cells).strip())
        elif not isinstance(cells, BadRow):
            names, written = (_names(cells) + [""] * header.unnamed)[: len(cells)], cells
            if title:
                note(f"the header is on line {line}; what is above it ({title[:60]!r}) is not read as rows.")
            [(name, count)] = Counter(filter(None, names)).most_common(1)
            if count > 1:
                yield line, Unreadable(name, f"{count} columns have this name", "Name them apart.")
                return


def _row(names: list[str], written: Sequence[str], cells: list[str]) -> TableRow | BadRow:
    if len(cells) < len(names) or any(cells[len(names) :]):
        return BadRow(
            None,
            f"the row has {len(cells)} cells and the header has {len(names)}",
            "Fill in every cell, and put those that hold the separator or a line break in quotes.",
        )
    if cells[0].casefold() == names[0] and len(names) > 1 and _names(cells) == names:
        return BadRow(None, "the row repeats the header", "Remove it.")
    if all(names):
        row = TableRow(zip(names, cells, strict=False))
    else:
        pairs = enumerate(zip(names, cells, strict=False), 1)
        row = TableRow((name or f"column_{index}", cell) for index, (name, cell) in pairs if name or cell)
    row.header = written
    return row


def _names(cells: list[str]) -> list[str]:
    names = [fold_name(cell) for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names
