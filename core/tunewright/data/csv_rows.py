"""CSV and TSV rows, as spreadsheets and scripts save them."""

import csv
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, islice

from tunewright.data.rows import MAX_ROW_CHARACTERS, BadRow, Rows, check_characters, too_large
from tunewright.data.tables import SAMPLE_ROWS, Cells, find_header, table_rows


def csv_rows(lines: Iterator[str], suffix: str, note: Callable[[str], None]) -> Rows:
    """The header settles the separator. Sniffers go by the cells, and take the `|` of `a|b` for one."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    sample = list(islice(lines, 5 * SAMPLE_ROWS))
    separators = "\t,;|" if suffix in (".tsv", ".tab") else ",;\t|"
    if sample and (declared := re.fullmatch(r'"?sep=(.)"?[,; ]*\n', sample[0], re.IGNORECASE)):
        separators, sample[0] = declared[1], "\n"
    headers = {s: find_header(islice(_records(sample, s, lambda _: None), SAMPLE_ROWS)) for s in separators}
    separator = max(headers, key=headers.__getitem__)
    return table_rows(_records(chain(sample, lines), separator, note), headers[separator], note)


def _records(lines: Iterable[str], separator: str, note: Callable[[str], None]) -> Iterator[Cells]:
    """Each record with its first line. A stray quote costs that line and no other."""
    source = iter(lines)
    taken: list[str] = []
    returned: deque[str] = deque()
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
        if cells and taken[1:] and _each_is_a_row(taken, separator, len(cells)):
            span = f"lines {number} to {number + len(taken) - 1} look like rows but lie between two quotes"
            note(f"{span}. They are read as {'rows, quotes and all' if separator == chr(9) else 'one row'}.")
            cells = None if separator == "\t" else cells
        if cells is None:
            returned.extendleft(reversed(taken[1:]))
            del taken[1:]
        yield number, _cleaned(cells, "".join(taken), separator)
        number += len(taken)
        taken.clear()


def _each_is_a_row(lines: list[str], separator: str, width: int) -> bool:
    """Prose has a space after its commas, and indented code has nothing before its tabs."""
    rows = [line.rstrip("\n").split(separator) for line in lines]
    return width > 1 and all(len(row) == width and row[0] and row[-1][:1].strip() for row in rows)


def _cleaned(cells: list[str] | None, text: str, separator: str) -> list[str] | BadRow:
    if len(text) > MAX_ROW_CHARACTERS:
        return too_large()
    if cells is None and separator != "\t":
        remedy = 'Put the whole cell in quotes, and write each quote inside it twice ("").'
        return BadRow(None, "a quote is not closed, or text follows the closing one", remedy)
    try:
        check_characters(text)
    except BadRow as error:
        return error
    # Many programs write TSV with no quoting at all. Indentation can matter in a cell of several lines.
    cells = text.rstrip("\n").split("\t") if cells is None else cells
    return [cell if "\n" in cell else cell.strip() for cell in cells]
