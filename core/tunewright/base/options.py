"""Typed options. Flags, recipes and help text all come from one pydantic model per plugin."""

import json
import types
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, field_validator

from tunewright.base.errors import InputError, suggest


class Options(BaseModel):
    """Base class of every plugin's options. A docstring under a field is its help text."""

    model_config = ConfigDict(
        extra="forbid", use_attribute_docstrings=True, validate_by_name=True, allow_inf_nan=False
    )

    @field_validator("*", mode="before")
    @classmethod
    def _read_command_line_text(cls, value: Any, info: ValidationInfo) -> Any:
        if not isinstance(value, str) or info.field_name is None:
            return value
        kinds = kinds_of(cls.model_fields[info.field_name].annotation)
        if str in kinds or not kinds & {list, tuple, dict}:
            return value
        if value.lstrip().startswith(("[", "{")):
            return json.loads(value)
        return [part.strip() for part in value.split(",") if part.strip()]

    @field_validator("*")
    @classmethod
    def _anchor_path(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, Path):
            folder: Path = (info.context or {}).get("folder") or Path()
            return (folder / value.expanduser()).resolve()
        return value


OptionsT = TypeVar("OptionsT", bound=BaseModel)


def parse_options(
    model: type[OptionsT], values: Mapping[str, Any], where: str, folder: Path | None = None
) -> OptionsT:
    """Validate `values`, or raise an InputError that starts with `where`. Paths are relative to `folder`."""
    try:
        return model.model_validate(dict(values), context={"folder": folder})
    except ValidationError as error:
        # A mistyped key also makes the intended one missing, so it goes first.
        problems = sorted(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        raise InputError(f"{where}: " + " ".join(_explain(model, p) for p in problems)) from None


def parse_assignments(assignments: Iterable[str]) -> dict[str, str]:
    """Read KEY=VALUE arguments."""
    values = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals or not key.strip():
            raise InputError(f"'{assignment}' is not an assignment. Write it as KEY=VALUE.")
        values[key.strip()] = value
    return values


def kinds_of(annotation: Any) -> set[Any]:
    """The types that a field's annotation allows, with its Literal, if it has one, left whole."""
    origin = get_origin(annotation)
    if origin is Annotated:
        return kinds_of(get_args(annotation)[0])
    if origin in (Union, types.UnionType):
        return {kind for member in get_args(annotation) for kind in kinds_of(member)}
    return {annotation if origin is Literal else origin or annotation}


def _explain(model: type[BaseModel], problem: Mapping[str, Any]) -> str:
    key = ".".join(str(part) for part in problem["loc"])
    if problem["type"] == "extra_forbidden":
        known = [field.alias or name for name, field in model.model_fields.items() if not field.exclude]
        return f"unknown key '{key}'. {suggest(key, known)}"
    if problem["type"] == "missing":
        return f"'{key}' is required."
    message = problem["msg"].removeprefix("Value error, ").rstrip(".")
    return f"'{key}' is {problem['input']!r}: {message}." if key else f"{message}."
