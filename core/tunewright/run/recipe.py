"""Recipes: settings and a list of stages, in TOML."""

import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tunewright.base.errors import InputError, suggest
from tunewright.base.options import parse_options
from tunewright.base.settings import Settings
from tunewright.data.rows import fold_name
from tunewright.data.text import read_text
from tunewright.host.registry import Registry
from tunewright.records import migrate
from tunewright.records.run import Recipe, RunRecord

TOML_SLIPS = (
    ("^```", "Remove the Markdown fence around the recipe."),
    ("[“”‘’]", "Use straight quotes, not curly ones."),
    ("\xa0", "It holds a no-break space: type a plain one."),
    (r"\\", "Write a path with forward slashes, or in 'single quotes'."),
    (r"=\s*-?\d+,\d", "Write numbers with a decimal point and no commas."),
    (r"=\s*[A-Za-z./~]", "Put text in quotes, and write true and false in lower case."),
)


def load_recipe(
    source: str | Path, overrides: Mapping[str, Any] | None = None, registry: Registry | None = None
) -> Recipe:
    """Read a recipe from a TOML file, from a run folder, or by the name of a built-in one.

    A key of `overrides` is a setting, STAGE.KEY or options.KEY, as for `run --set`.
    """
    path = Path(source).expanduser()
    if record := RunRecord.find(path):
        values, folder = record.given_recipe(), Path(record.relative_to)
    elif path.is_file():
        values, folder = _read_toml(path), path.resolve().parent
    elif path.suffix or len(path.parts) > 1:
        raise InputError(f"The recipe {source} does not exist. Check the path.")
    else:
        built_in = (registry or Registry.discover()).get("recipe", str(source)).load()
        values, folder = _read_toml(Path(built_in)), Path.cwd()
    for key, value in (overrides or {}).items():
        _override(values, key, value)
    return parse_options(Recipe, {**values, "folder": folder}, str(source))


def _read_toml(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        values = tomllib.loads(text)
    except RecursionError:
        raise InputError(f"{path} is nested too deeply to be a recipe. Check that it is one.") from None
    except tomllib.TOMLDecodeError as error:
        place = re.search(r"line (\d+)", str(error))
        line = text.split("\n")[int(place[1]) - 1] if place else ""
        remedy = next((remedy for marks, remedy in TOML_SLIPS if re.search(marks, line)), "Fix that line.")
        raise InputError(f"{path} is not valid TOML: {error}. {remedy}") from error
    values = _folded_keys(values, path)
    if isinstance(stages := values.get("stages"), list):
        values["stages"] = [
            migrate.stage(_folded_keys(stage, path)) if isinstance(stage, dict) else stage for stage in stages
        ]
    return values


def _folded_keys(table: dict[str, Any], path: Path) -> dict[str, Any]:
    """Normalise the spelling of a table's keys, so that `Batch-Size` means `batch_size`."""
    folded = {fold_name(key): value for key, value in table.items()}
    if len(folded) < len(table):
        raise InputError(f"{path} gives a key twice, in two spellings: {', '.join(table)}. Keep one.")
    return folded


def _override(values: dict[str, Any], key: str, value: Any) -> None:
    if key in ("data", "test_data", "model"):
        value = Settings().locate(str(value))  # typed here, so relative to here and not to the recipe
    head, dot, rest = key.removeprefix("stages.").partition(".")
    listed = values.get("stages")
    tables = [stage for stage in listed if isinstance(stage, dict)] if isinstance(listed, list) else []
    stages = {str(stage.get("name", stage.get("kind"))): stage for stage in tables}
    if not dot:
        values[key] = value
    elif head in stages:
        stages[head].pop({"steps": "epochs", "epochs": "steps"}.get(rest), None)
        stages[head][rest] = value
    elif head == "options" or head in ("train", "backend", "judge", "sandbox", "reward", "rival", "tracker"):
        values.setdefault("options", {})[key.removeprefix("options.")] = value
    else:
        raise InputError(f"--set {key}: there is no stage '{head}'. {suggest(head, [*stages, 'options'])}")
