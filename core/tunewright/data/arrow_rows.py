"""Parquet and Arrow rows, as plain JSON values."""

import math
from pathlib import Path
from typing import Any

from tunewright.base.errors import InputError, require
from tunewright.data.rows import MAX_NESTING, MAX_ROW_CHARACTERS, BadRow, Fields, Rows, too_deep, too_large


def arrow_rows(path: Path) -> Rows:
    require("pyarrow", "parquet", f"Reading {path.name}")
    import pyarrow.ipc
    import pyarrow.parquet

    try:
        with path.open("rb") as file:
            if path.suffix.lower() == ".arrow":
                batches = pyarrow.ipc.open_stream(file)
            else:
                batches = pyarrow.parquet.ParquetFile(file).iter_batches(batch_size=1024)
            for batch in batches:
                for index, row in enumerate(batch.to_pylist(maps_as_pydicts="strict")):
                    if (
                        batch.nbytes > MAX_ROW_CHARACTERS
                        and batch.slice(index, 1).nbytes > MAX_ROW_CHARACTERS
                    ):
                        yield None, too_large()
                    else:
                        yield None, _row(row)
    except (pyarrow.ArrowException, OSError, KeyError) as error:
        raise InputError(f"{path} is not a whole Parquet or Arrow file ({error}). Write it again.") from error


def _row(row: dict[str, Any]) -> Fields | BadRow:
    try:
        return Fields((key, _plain(value, 1)) for key, value in row.items())
    except BadRow as error:
        return error


def _plain(value: Any, depth: int) -> Any:
    if isinstance(value, dict | list) and depth >= MAX_NESTING:
        raise too_deep()
    if isinstance(value, dict):
        # A column's objects all get the same keys, with nulls for those that they never had.
        return {str(key): _plain(member, depth + 1) for key, member in value.items() if member is not None}
    if isinstance(value, list):
        return [_plain(member, depth + 1) for member in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            raise BadRow(
                None, "the row holds binary data", "Only text can be read: drop that column."
            ) from None
    return value if value is None or isinstance(value, str | int) else str(value)
