"""The columns of ids that keep related rows in one split."""

import re
from collections.abc import Iterable
from contextlib import suppress

from tunewright.data import columns
from tunewright.data.cells import NULLS, SHEET_ERRORS, Row, cell, nested
from tunewright.data.rows import BadRow, fold_name
from tunewright.data.sample import Sample

NO_IDS = frozenset(map(str.casefold, NULLS | SHEET_ERRORS)).union(
    ("", "-", "-1", "none", "na", "n/a", "unknown", "anonymous", "guest")
)


def id_name(path: str) -> str:
    """What a column of ids is called, in whichever object it lies."""
    return fold_name(path.rstrip(".").rpartition(".")[2])


def group_id(row: Row, path: str) -> str | None:
    """The id in a cell, if it holds one. pandas writes 17 as 17.0 in a column where a value is missing."""
    with suppress(BadRow):
        if (id := str(cell(row, path)).strip().casefold().removesuffix(".0")) not in NO_IDS:
            return id
    return None


def id_paths(sample: Sample, target: str | None) -> list[str]:
    """The columns, and the keys within them, that name a conversation, a customer or the like."""
    paths = [name for name in sample.names if name != fold_name(target or "")]
    for name in sample.names:
        for value in sample.values(name)[:20] if name in columns.HOLDERS else ():
            with suppress(BadRow):
                inner = nested(value, name)
                paths += [f"{name}.{fold_name(key)}" for key in inner] if isinstance(inner, dict) else []
    return [
        path
        for path in dict.fromkeys(paths)
        if (named := columns.GROUP_ID.fullmatch(id_name(path)))
        and (named[1] or sample.mostly(path, lambda value: re.fullmatch(r"\S*[\d@]\S*", str(value))))
    ]


def has_two_ids(rows: Iterable[Row], path: str) -> bool:
    """An id that every row shares, such as the user's own account, tells no rows apart."""
    ids = filter(None, (group_id(row, path) for row in rows))
    first = next(ids, None)
    return any(id != first for id in ids)
