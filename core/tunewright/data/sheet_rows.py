"""The rows of a spreadsheet: xlsx, xls or ods."""

import io
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path

from python_calamine import CalamineError, CalamineSheet, SheetTypeEnum, SheetVisibleEnum, load_workbook

from tunewright.base.errors import InputError, suggest
from tunewright.data.rows import Rows, fold_name
from tunewright.data.tables import SAMPLE_ROWS, Cells, find_header, table_rows


def sheet_rows(content: bytes, path: Path, asked: str | None, note: Callable[[str], None]) -> Rows:
    """The rows of the sheet that is asked for, or of the only one that looks like a table of examples."""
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
    headers = {name: find_header(islice(_cells(s), SAMPLE_ROWS)) for name, s in sheets.items() if s.height}
    likeness = {name: (header.several_columns, header.familiar) for name, header in headers.items()}
    best = [name for name in headers if likeness[name] == max(likeness.values())]
    if len(best) > 1:
        flags = " or ".join(f"-o sheet={name!r}" for name in best)
        raise InputError(f"{path} has {len(best)} sheets that could hold the rows. Name one, with {flags}.")
    for name in best:
        if len(headers) > 1:
            note(f"of the sheets {', '.join(headers)}, only '{name}' is read. -o sheet=NAME picks another.")
        yield from table_rows(_cells(sheets[name]), headers[name], note)


def _cells(sheet: CalamineSheet) -> Iterator[Cells]:
    for line, row in enumerate(sheet.iter_rows(), 1):
        yield line, [_text(cell) for cell in row]


def _text(cell: object) -> str:
    """A cell as a CSV export has it. A workbook keeps every number as a float, and shows 15 digits."""
    if isinstance(cell, float | bool):
        return str(cell).upper() if isinstance(cell, bool) else f"{cell:.15g}"
    text = str(cell).replace("\r\n", "\n")
    return text if "\n" in text else text.strip()
