"""The JSON schema that a file's targets have in common."""

import json
import os
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from tunewright import JsonSchema
from tunewright.base.seeds import seeded_sample
from tunewright.chat.quotes import QUOTE, escape_pattern, is_quote
from tunewright.play.json_values import read_json
from tunewright_tasks.dataset.answers import ROWS_THAT_SHOW_THE_KIND, mostly

Schema = dict[str, Any]


class Quote(str):
    """A value that stands in its row's input."""


TYPES = {type(None): "null", bool: "boolean", int: "number", float: "number", str: "string", Quote: "string"}
MOST_KEYS = 200  # more than these are data, not names of fields
MOST_CHOICES = 50
# A field is closed to new values only on strong evidence: each value recurs, and often on average.
LEAST_OF_EACH, LEAST_ON_AVERAGE = 5, 20
QUOTED_SHARE = 0.98  # real files have a few values that were joined or mistyped


def are_objects(targets: Sequence[Any]) -> bool:
    """Whether nearly all targets are JSON objects."""
    sample = seeded_sample(targets, ROWS_THAT_SHOW_THE_KIND, 0)
    return mostly([_object(target) is not None for target in sample])


def target_schema(targets: Sequence[Any], inputs: Sequence[str] = ()) -> JsonSchema | None:
    """A schema that allows the targets as they are written, or None unless all are JSON objects.

    A field whose values nearly always quote their rows' `inputs` must do so.
    """
    values = [_object(target) for target in targets]
    if not values or None in values:
        return None
    schema = _schema(list(map(_with_quotes, values, inputs)) or values)
    for comma, colon in ((", ", ": "), (",", ":")):
        written = partial(json.dumps, separators=(comma, colon))
        if all(
            t in (written(v, ensure_ascii=False), written(v)) for t, v in zip(targets, values, strict=True)
        ):
            spacing = {"item_separator": comma, "key_separator": colon, "whitespace_pattern": None}
            return JsonSchema(schema | {"x-guidance": spacing | {"whitespace_flexible": False}})
    return JsonSchema(schema)


def _object(target: Any) -> Any:
    """A target in a code fence is no object here, since the model is to write the fence too."""
    if not (isinstance(target, str) and target.lstrip().startswith("{")):
        return None
    try:
        return read_json(target)
    except ValueError:
        return None


def _with_quotes(value: Any, source: str) -> Any:
    if isinstance(value, dict):
        return {key: _with_quotes(each, source) for key, each in value.items()}
    if isinstance(value, list):
        return [_with_quotes(each, source) for each in value]
    return Quote(value) if isinstance(value, str) and is_quote(value, source) else value


def _string_schema(values: Sequence[str]) -> Schema:
    counts = Counter(map(str, values))
    few = 1 < len(counts) <= min(MOST_CHOICES, len(values) / LEAST_ON_AVERAGE)
    if few and min(counts.values()) >= LEAST_OF_EACH:
        return {"enum": sorted(counts)}
    quotes = sum(isinstance(value, Quote) for value in values)
    return dict(QUOTE) if quotes >= max(LEAST_ON_AVERAGE, QUOTED_SHARE * len(values)) else {"type": "string"}


def _schema(values: Sequence[Any]) -> Schema:
    objects = [value for value in values if isinstance(value, dict)]
    lists = [value for value in values if isinstance(value, list)]
    options = [_object_schema(objects)] if objects else []
    if lists:
        items = [item for each in lists for item in each]
        options.append({"type": "array", **({"items": _schema(items)} if items else {})})
    for name in sorted({TYPES[type(value)] for value in values if type(value) in TYPES}):
        strings = [value for value in values if isinstance(value, str)]
        options.append(_string_schema(strings) if name == "string" else {"type": name})
    return options[0] if len(options) == 1 else {"anyOf": options}


def _object_schema(objects: Sequence[Mapping[str, Any]]) -> Schema:
    """Keys that open every object in one order are required. The others may come in any order."""
    members = defaultdict(list)
    for each in objects:
        for key, value in each.items():
            members[key].append(value)
    if len(members) > MOST_KEYS:
        return {"type": "object"}
    orders: list[Any] = [list(each) for each in objects]
    leading = list(os.path.commonprefix(orders))
    alike = defaultdict(list)
    for key in sorted(members.keys() - set(leading)):
        alike[json.dumps(_schema(members[key]))].append(escape_pattern(key))
    others = {f"^({'|'.join(keys)})$": json.loads(schema) for schema, keys in alike.items()}
    return {
        "type": "object",
        "properties": {key: _schema(members[key]) for key in leading},
        "required": leading,
        **({"patternProperties": others} if others else {}),
        "additionalProperties": False,
    }
