"""Rewards for a reply's form, which need no target."""

import re
from pathlib import Path
from typing import Literal, Self

from pydantic import NonNegativeInt, PositiveInt, field_validator, model_validator

from tunewright import Context, Episode, InputError, Options, Reward, Score, per_episode
from tunewright.base.text import count_words, fold_answer
from tunewright.data.text import read_text
from tunewright.play.json_values import read_json
from tunewright.play.replies import expected, said


class RegexOptions(Options):
    pattern: str
    """A Python regular expression. If it has a group named `answer`, that must be the target too."""
    full: bool = False
    """The whole reply must match, and not just a part."""

    @field_validator("pattern")
    @classmethod
    def _compiles(cls, pattern: str) -> str:
        try:
            re.compile(pattern)
        except re.error as error:
            raise ValueError(f"it is not a regular expression ({error})") from error
        return pattern


class SchemaOptions(Options):
    file: Path | None = None
    """A JSON Schema file. Without one, any JSON object or list will do."""


class LengthOptions(Options):
    min: NonNegativeInt = 1
    """The shortest length that gets the full reward."""
    max: PositiveInt = 50
    """The longest length that gets the full reward."""
    unit: Literal["words", "characters"] = "words"
    """What the length is counted in."""

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.min > self.max:
            raise ValueError("min is above max")
        return self


def regex(options: RegexOptions, context: Context) -> Reward:
    pattern = re.compile(options.pattern, re.DOTALL)

    def grade(episode: Episode) -> Score:
        match = (pattern.fullmatch if options.full else pattern.search)(episode.completion.strip())
        feedback = "" if match else f"The reply must match {options.pattern}"
        if "answer" not in pattern.groupindex:
            return Score(bool(match), {"format": bool(match)}, feedback)
        target = expected(episode, "regex")
        right = match is not None and fold_answer(match["answer"] or "") == fold_answer(target)
        return Score(right, {"format": bool(match), "accuracy": right}, feedback)

    return per_episode(grade)


def json_schema(options: SchemaOptions, context: Context) -> Reward:
    from jsonschema import SchemaError, exceptions, validators
    from referencing import Registry

    try:
        schema = read_json(read_text(options.file)) if options.file else {"type": ["object", "array"]}
        kind = validators.validator_for(schema)
        kind.check_schema(schema)
    except (ValueError, TypeError, SchemaError) as error:
        cause = getattr(error, "message", error)
        raise InputError(f"{options.file} is not a JSON Schema ({cause}). Correct it.") from error
    validator = kind(schema, registry=Registry())  # an empty registry, so that no `$ref` is downloaded

    def grade(episode: Episode) -> Score:
        try:
            value = read_json(said(episode))
        except ValueError as error:
            return Score(0, {"json": 0, "schema": 0}, f"The reply is not JSON: {error}")
        fault = exceptions.best_match(validator.iter_errors(value))
        return Score(fault is None, {"json": 1, "schema": fault is None}, fault.message if fault else "")

    return per_episode(grade)


def length(options: LengthOptions, context: Context) -> Reward:
    def grade(episode: Episode) -> Score:
        text = episode.completion.strip()
        size = count_words(text) if options.unit == "words" else len(text)
        # Outside the range it falls off gradually, so that a group of long replies still has a best one.
        value = size / options.min if size < options.min else options.max / max(size, options.max)
        feedback = "" if value == 1 else f"Write {options.min} to {options.max} {options.unit}, not {size}."
        return Score(value, {options.unit: size}, feedback)

    return per_episode(grade)
