"""Tables and functions from a program's memory, saved as files so that a run can be resumed and evaluated."""

import inspect
import json
import keyword
import logging
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import wraps
from pathlib import Path
from typing import Any, ParamSpec, TypeVar, cast

from tunewright.base.errors import InputError
from tunewright.base.files import private_outputs, write_atomic
from tunewright.base.text import short_hash
from tunewright.host.registry import Registry
from tunewright.operations.function_source import Unstorable, module_source
from tunewright.play.function_reward import FunctionReward
from tunewright.run.folder import GIVEN, earlier_run

log = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")
Rows = Any
"""A file of rows, or a table in its place: a list of dicts, a pandas DataFrame or a `datasets.Dataset`."""
Reward = str | Callable[..., Any]
Rewards = Reward | Sequence[Reward | tuple[Reward, float]]
"""Rewards by name, as FILE.py:FUNCTION or as functions. In a tuple, each comes with its weight."""
TABLES = ("source", "file", "against", "data", "more_data", "test_data", "train_data", "out_of_scope", "gold")


def table_rows(table: Any) -> list[dict[str, Any]] | None:
    """The rows of a list of dicts, a pandas DataFrame or a `datasets.Dataset`. None for anything else."""
    if hasattr(table, "columns") and hasattr(table, "notna"):
        if not table.columns.is_unique:
            raise InputError("The table has two columns of the same name. Rename one.")
        return list(table.astype(object).where(table.notna(), None).to_dict("records"))
    if hasattr(table, "features") and hasattr(table, "with_format"):
        classes = {name: kind for name, kind in (table.features or {}).items() if hasattr(kind, "int2str")}
        return [
            row
            | {n: kind.int2str(row[n]) if row[n] not in (None, -1) else None for n, kind in classes.items()}
            for row in table.with_format(None)
        ]
    if isinstance(table, list | tuple) and table and all(isinstance(row, Mapping) for row in table):
        return list(map(dict, table))
    return None


def reads_rows(function: Callable[P, T]) -> Callable[P, T]:
    """Let an operation take a table for any file of rows, and keep what it writes as private as its rows."""
    names = list(inspect.signature(function).parameters)

    @wraps(function)
    def call(*arguments: P.args, **keywords: P.kwargs) -> T:
        inspect.signature(function).bind(*arguments, **keywords)
        given: dict[str, Any] = dict(zip(names, arguments, strict=False)) | keywords
        with private_outputs(), stored_inputs(given, None, given.get("registry")) as (values, registry):
            return cast(Callable[..., T], function)(**values | {"registry": registry})

    return call


@contextmanager
def stored_inputs(
    values: Mapping[str, Any], out: str | Path | None, registry: Registry | None, resume: bool | None = None
) -> Iterator[tuple[dict[str, Any], Registry]]:
    """The keywords with a path in place of each table and function, and a registry that knows the functions.

    The files go into the folder `out` or, without one, into a folder that lasts as long as the block.
    `resume` is given where `out` is a run's folder.
    """
    registry, files = registry or Registry.discover(), {}
    with ExitStack() as stack:
        folder = (
            Path(out, GIVEN).resolve() if out else Path(stack.enter_context(tempfile.TemporaryDirectory()))
        )

        def store(stem: str, suffix: str, text: str) -> str:
            # Named after their content, so that a run is not resumed with other rows.
            files[path := folder / f"{stem}-{short_hash(text)[:8]}{suffix}"] = text
            return str(path)

        def table(key: str, value: Any) -> Any:
            if rows := table_rows(value):
                lines = (json.dumps(row, ensure_ascii=False, default=_plain) + "\n" for row in rows)
                return store(key, ".jsonl", "".join(lines))
            if isinstance(value, list | tuple) and (key == "more_data" or (key == "data" and value)):
                return [table("more_data", each) for each in value]
            if not isinstance(value, str | os.PathLike | None):
                raise InputError(
                    f"{key} is an empty table or a {type(value).__name__}. Give a path, a list of dicts, "
                    "a pandas DataFrame or one split of a dataset."
                )
            return value

        def reward(given: Any) -> Any:
            function, weight = given if isinstance(given, tuple) else (given, None)
            if callable(function):
                function = function.function if isinstance(function, FunctionReward) else function
                name = getattr(function, "__name__", "")
                name = name if name.isidentifier() and not keyword.iskeyword(name) else "reward"
                name += str(len(files) + 1) * any(path.stem.rpartition("-")[0] == name for path in files)
                spec = f"{store(name, '.py', _reward_source(function, name))}:{name}"
                registry.functions[spec], function = function, spec
            return function if weight is None else f"{function}@{weight}"

        stored = dict(values) | {key: table(key, values[key]) for key in TABLES if key in values}
        if isinstance(predictions := values.get("predictions"), Mapping):
            stored["predictions"] = {name: table("predictions", each) for name, each in predictions.items()}
        elif rows := table_rows(predictions):
            stored["predictions"] = {"predictions": table("predictions", rows)}
        if rewards := values.get("rewards"):
            stored["rewards"] = list(
                map(reward, [rewards] if callable(rewards) or isinstance(rewards, str) else rewards)
            )
        if files and out and resume is not None:
            earlier_run(Path(out), resume)
        for path, text in files.items():
            if not path.exists():
                write_atomic(path, text)
        yield stored, registry


def _reward_source(function: Any, name: str) -> str:
    try:
        return module_source(function, name)
    except Unstorable as error:
        said = f"The reward '{name}' cannot be stored with the run, as {error}."
        log.warning(f"{said} To evaluate or resume, pass it as `rewards=` again.")
        return f"raise RuntimeError({f'{said} Pass it as `rewards=` again, or define it in this file'!r})\n"


def _plain(value: Any) -> Any:
    """NumPy's values as JSON's, and others, such as dates, as text."""
    return value.tolist() if hasattr(value, "tolist") else str(value)
