"""Parquet and Arrow rows, as plain JSON values."""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import pyarrow.ipc
import pyarrow.parquet

from tunewright.base.errors import InputError
from tunewright.data.rows import MAX_NESTING, MAX_ROW_CHARACTERS, BadRow, Fields, Rows, too_deep, too_large


def arrow_rows(file: IO[bytes], path: Path, classes: dict[str, Sequence[str]]) -> Rows:
    """The names of the file's `ClassLabel` columns are added to `classes`, before the first row comes."""
    try:
        if path.suffix.lower() == ".arrow":
            batches = pyarrow.ipc.open_stream(file)
            schema = batches.schema
        else:
            table = pyarrow.parquet.ParquetFile(file)
            batches, schema = table.iter_batches(batch_size=1024), table.schema_arrow
        described = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
        classes |= class_names(described.get("info", {}).get("features") or {})
        for batch in batches:
            large = batch.nbytes > MAX_ROW_CHARACTERS
            for index, row in enumerate(batch.to_pylist(maps_as_pydicts="strict")):
                over = large and batch.slice(index, 1).nbytes > MAX_ROW_CHARACTERS
                yield None, too_large() if over else _row(row)
    except (pyarrow.ArrowException, OSError, KeyError, ValueError) as error:
        raise InputError(f"{path} is not a whole Parquet or Arrow file ({error}). Write it again.") from error


def class_names(features: Mapping[str, Any]) -> dict[str, Sequence[str]]:
    """Of features as `datasets` stores them, the columns that hold a class or a list of classes."""
    inner = {k: v[0] if isinstance(v, list) else v.get("feature", v) for k, v in features.items()}
    return {k: v["names"] for k, v in inner.items() if isinstance(v, dict) and v.get("_type") == "ClassLabel"}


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
