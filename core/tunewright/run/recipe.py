"""Recipes: settings and a list of stages, in TOML."""

import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from tunewright.base.errors import InputError, suggest
from tunewright.base.options import parse_options
from tunewright.base.settings import Settings
from tunewright.data.rows import fold_name
from tunewright.data.text import read_text
from tunewright.host.registry import Registry
from tunewright.run.folder import read_record

TOML_SLIPS = (
    ("^```", "Remove the Markdown fence around the recipe."),
    ("[“”‘’]", "Use straight quotes, not curly ones."),
    ("\xa0", "It holds a no-break space: type a plain one."),
    (r"\\", "Write a path with forward slashes, or in 'single quotes'."),
    (r"=\s*-?\d+,\d", "Write numbers with a decimal point and no commas."),
    (r"=\s*[A-Za-z./~]", "Put text in quotes, and write true and false in lower case."),
)


class StageSpec(BaseModel):
    """A stage's kind and name. Its other keys are options, which its plugin validates."""

    model_config = ConfigDict(extra="allow")

    kind: str
    name: str = Field(pattern=r"^\w[\w+-]*$")

    @model_validator(mode="before")
    @classmethod
    def _name_after_kind(cls, values: Any) -> Any:
        return {"name": values.get("kind", "stage"), **values} if isinstance(values, dict) else values

    @property
    def options(self) -> dict[str, Any]:
        return dict(self.model_extra or {})


class Recipe(Settings):
    """Settings together with a list of stages to run in order, as a TOML recipe holds them."""

    format_version: Literal[1] = 1
    """The version of the recipe format."""
    stages: list[StageSpec] = Field(min_length=1)
    """The stages, each with its kind, its name and its options."""

    @model_validator(mode="after")
    def _distinct_names(self) -> Self:
        names = ["base", *(stage.name for stage in self.stages)]
        for name in names:
            if names.count(name) > 1:
                raise ValueError(f"the stage name '{name}' is taken; give the stage another `name`")
        return self


def load_recipe(
    source: str | Path, overrides: Mapping[str, Any] | None = None, registry: Registry | None = None
) -> Recipe:
    """Read a recipe from a TOML file, from a run folder, or by the name of a built-in one.

    A key of `overrides` is a setting, STAGE.KEY or options.KEY, as for `run --set`.
    """
    path = Path(source).expanduser()
    if record := read_record(path):
        values, folder = record["config"], Path(record.get("relative_to", "."))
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
            _folded_keys(stage, path) if isinstance(stage, dict) else stage for stage in stages
        ]
    return values


def _folded_keys(table: dict[str, Any], path: Path) -> dict[str, Any]:
    """Normalise the spelling of a table's keys, so that `Batch-Size` means `batch_size`."""
    folded = {fold_name(key): value for key, value in table.items()}
    if len(folded) < len(table):
        raise InputError(f"{path} gives a key twice, in two spellings: {', '.join(table)}. Keep one.")
    return folded


def changed_options(options: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """A stage's options with the user's changes. What the user sets is no longer chosen for them."""
    kept = dict(options)
    if isinstance(fitted := kept.get("from_data"), list):
        kept["from_data"] = [] if changes.get("steps") else [key for key in fitted if str(key) not in changes]
    if kept.get("fit_lr") and "lr" in changes:
        kept["fit_lr"] = False
    return kept | dict(changes)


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
        stages[head].update(changed_options(stages[head], {rest: value}))
    elif head == "options" or head in ("train", "backend", "judge", "sandbox", "reward", "rival", "tracker"):
        values.setdefault("options", {})[key.removeprefix("options.")] = value
    else:
        raise InputError(f"--set {key}: there is no stage '{head}'. {suggest(head, [*stages, 'options'])}")
