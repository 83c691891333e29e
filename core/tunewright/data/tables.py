"""CSV files and spreadsheets: finding the header, and making a row of each line below it."""

import csv
import io
import re
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from functools import partial
from itertools import chain, islice
from pathlib import Path

from python_calamine import CalamineError, CalamineSheet, SheetTypeEnum, SheetVisibleEnum, load_workbook

from tunewright.base.errors import InputError, suggest
from tunewright.data.columns import FAMILIAR
from tunewright.data.rows import (
    MAX_ROW_CHARACTERS,
    BadRow,
    EmptyRow,
    ReadOptions,
    Rows,
    TableRow,
    check_characters,
    fold_name,
    too_large,
)

SAMPLE_ROWS = 200
TITLE_ROWS = 20  # how far down the header may be
QUOTING = 'Put a cell that holds a quote in quotes, and write each quote inside it twice ("").'
UNCLOSED_QUOTE = ("a quote is not closed, or text follows the closing one", QUOTING)

Cells = tuple[int, list[str] | BadRow]  # with their line


@dataclass(frozen=True, order=True)
class Header:
    """The line that names a table's columns. Of two candidates, the greater is the likelier."""

    familiar: bool = False
    several_columns: bool = False
    agreement: float = 0  # the share of rows that are as wide
    line: int = field(default=0, compare=False)
    unnamed: int = field(default=0, compare=False)  # last columns that every row fills


def find_header(sample: Iterable[Cells], present: bool | None = None) -> Header:
    """`present` is False for a table without one, whose header is then on line 0."""
    rows = [(line, _names(cells)) for line, cells in sample if isinstance(cells, list)]
    filled = [(line, names) for line, names in rows if names]
    if not filled:
        return Header()
    top = [(line, names) for line, names in filled[:TITLE_ROWS] if not names[0].startswith("#") or names[1:]]
    widths = Counter(len(names) for _, names in filled)
    width = max(widths, key=lambda width: (widths[width], width))
    if present is False:
        return Header(False, width > 1, widths[width] / len(filled), 0, width)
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
    names = written = [f"column_{index + 1}" for index in range(header.unnamed)]
    title = ""
    for line, cells in records:
        if line > header.line:
            if isinstance(cells, BadRow):
                yield line, cells.holding(cells.cells, written)
            elif any(cells):
                row = _row(names, written, cells)
                yield line, row.holding(cells, written) if isinstance(row, BadRow) else row
            elif cells or len(names) == 1:  # in a table of one column, a blank line is an empty cell
                yield line, EmptyRow().holding(cells, written)
        elif line < header.line:
            title = title or ("" if isinstance(cells, BadRow) else " ".join(cells).strip())
        elif not isinstance(cells, BadRow):
            names, written = (_names(cells) + [""] * header.unnamed)[: len(cells)], cells
            if title:
                note(f"the header is on line {line}; what is above it ({title[:60]!r}) is not read as rows.")
            names, written = _numbered(names), _numbered(written)


def _numbered(names: list[str]) -> list[str]:
    """Columns of one name, as Jira writes for a field with several values, become NAME#1, NAME#2."""
    total, seen = Counter(map(fold_name, names)), Counter[str]()
    numbered = []
    for name in names:
        seen[key := fold_name(name)] += 1
        numbered.append(f"{name}#{seen[key]}" if key and total[key] > 1 else name)
    return numbered


def _row(names: list[str], written: Sequence[str], cells: list[str]) -> TableRow | BadRow:
    if len(cells) < len(names) or any(cells[len(names) :]):
        return BadRow(
            None,
            f"the row has {len(cells)} cells and the header has {len(names)}",
            "Fill in every cell, and put those that hold the separator or a line break in quotes.",
        )
    if cells[0].casefold() == names[0] and len(names) > 1 and _numbered(_names(cells)) == names:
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


def csv_rows(lines: Iterator[str], suffix: str, header: bool | None, note: Callable[[str], None]) -> Rows:
    """The header settles the separator. Sniffers go by the cells, and take the `|` of `a|b` for one."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    sample = list(islice(lines, 5 * SAMPLE_ROWS))
    separators = "\t,;|" if suffix in (".tsv", ".tab") else ",;\t|"
    if sample and (declared := re.fullmatch(r'"?sep=(.)"?[,; ]*\n', sample[0], re.IGNORECASE)):
        separators, sample[0] = declared[1], "\n"
    headers = {s: find_header(islice(_records(sample, s), SAMPLE_ROWS), header) for s in separators}
    separator = max(headers, key=headers.__getitem__)
    return table_rows(_records(chain(sample, lines), separator), headers[separator], note)


def _records(lines: Iterable[str], separator: str) -> Iterator[Cells]:
    """Each record with its first line. A stray quote costs that line and no other."""
    source = iter(lines)
    taken: list[str] = []
    returned: deque[str] = deque()
    seen: set[tuple[int, str]] = set()  # the cells of the first rows, each with its column
    reader = partial(csv.reader, delimiter=separator, skipinitialspace=True, strict=True)
    spaces_after_quote = re.compile(rf'" +(?={re.escape(separator)}|\n?\Z)')

    def feed() -> Iterator[str]:
        while line := returned.popleft() if returned else next(source, ""):
            taken.append(line)
            yield line

    number, records = 1, reader(feed())
    while True:
        try:
            if (cells := next(records, None)) is None:
                return
        except csv.Error:
            records = reader(feed())
            try:
                cells = next(reader([spaces_after_quote.sub('"', "".join(taken))]))
            except csv.Error:
                cells = None
        fault = UNCLOSED_QUOTE
        if cells and taken[1:] and _are_rows(taken, separator, len(cells), seen):
            span = f"lines {number} to {number + len(taken) - 1} look like rows, but lie between two quotes"
            cells, fault = None, (span, f"{QUOTING} If they are one cell, save the table as JSONL or .xlsx.")
        if cells is None:
            returned.extendleft(reversed(taken[1:]))
            del taken[1:]
        if cells and number <= 5 * SAMPLE_ROWS:
            seen.update(cell for cell in enumerate(map(str.strip, cells)) if cell[1])
        split = () if cells else taken[0].rstrip("\n").split(separator)
        # Many programs write TSV with no quoting at all.
        quoted = cells is not None or separator == "\t" or len(taken[0]) > MAX_ROW_CHARACTERS
        yield number, _cleaned(cells, "".join(taken)) if quoted else BadRow(None, *fault).holding(split)
        number += len(taken)
        taken.clear()


def _are_rows(lines: list[str], separator: str, width: int, seen: set[tuple[int, str]]) -> bool:
    """Whether two stray quotes made one record of several rows.

    Such lines are each as wide as a row, and are many or hold cells that other rows have. Prose has a space
    after its commas, and indented code has nothing before its tabs.
    """
    rows = [line.rstrip("\n").split(separator) for line in lines if line.strip()]
    wide = [row for row in rows if len(row) == width > 1 and row[0]]
    if len(wide) < max(2, 0.9 * len(rows)) or wide[0] is not rows[0]:
        return False
    known = [not seen.isdisjoint(enumerate(map(str.strip, row))) for row in wide]
    if sum(known) > len(wide) / 2:
        return True
    return (separator == "\t" or len(wide) > 2) and sum(row[-1][:1].isspace() for row in wide) <= len(
        wide
    ) / 10


def _cleaned(cells: list[str] | None, text: str) -> list[str] | BadRow:
    if len(text) > MAX_ROW_CHARACTERS:
        return too_large()
    cells = text.rstrip("\n").split("\t") if cells is None else cells
    try:
        check_characters(text)
    except BadRow as error:
        return error.holding(cells)
    return list(map(_stripped, cells))


def _stripped(cell: str) -> str:
    """Indentation can matter in a cell of several lines."""
    return cell if "\n" in cell else cell.strip()


def sheet_rows(content: bytes, path: Path, options: ReadOptions, note: Callable[[str], None]) -> Rows:
    """The rows of the sheet that is asked for, or of the only one that looks like a table of examples."""
    asked = options.sheet
    try:
        book = load_workbook(io.BytesIO(content))
        sheets = {
            about.name: book.get_sheet_by_name(about.name)
            for about in book.sheets_metadata
            if about.typ == SheetTypeEnum.WorkSheet
            and (
                fold_name(about.name) == fold_name(asked)
                if asked
                else about.visible == SheetVisibleEnum.Visible
            )
        }
    except CalamineError as error:
        raise InputError(
            f"{path} is a zip or Office file, but no readable workbook ({error}). "
            "Save the sheet as CSV, or unpack the archive."
        ) from error
    if asked and not sheets:
        raise InputError(f"{path} has no sheet '{asked}'. {suggest(asked, book.sheet_names)}")
    tables = {name: _cells(sheet) for name, sheet in sheets.items() if sheet.height}
    headers = {name: find_header(cells[:SAMPLE_ROWS], options.header) for name, cells in tables.items()}
    likeness = {name: (header.several_columns, header.familiar) for name, header in headers.items()}
    best = [name for name in headers if likeness[name] == max(likeness.values())]
    if len(best) > 1:
        flags = " or ".join(f"-o sheet={name!r}" for name in best)
        raise InputError(f"{path} has {len(best)} sheets that could hold the rows. Name one, with {flags}.")
    for name in best:
        if len(headers) > 1:
            note(f"of the sheets {', '.join(headers)}, only '{name}' is read. -o sheet=NAME picks another.")
        yield from table_rows(tables[name], headers[name], note)


def _cells(sheet: CalamineSheet) -> list[Cells]:
    """A cell that is merged over several rows belongs to each of them."""
    rows = [list(map(_text, row)) for row in sheet.to_python(skip_empty_area=False)]
    for (top, column), (bottom, _) in sheet.merged_cell_ranges or ():
        for row in rows[top + 1 : bottom + 1]:
            if any(row) and column < len(row):
                row[column] = rows[top][column]
    left = sheet.start[1] if sheet.start else 0
    return [(line, row[left:]) for line, row in enumerate(rows, 1)]


def _text(cell: object) -> str:
    """A cell's value. A workbook keeps every number as a float, and shows 15 digits of a fraction."""
    if isinstance(cell, float):
        return format(Decimal(repr(cell) if cell.is_integer() else f"{cell:.15g}").normalize(), "f")
    return str(cell).upper() if isinstance(cell, bool) else _stripped(str(cell).replace("\r\n", "\n"))
