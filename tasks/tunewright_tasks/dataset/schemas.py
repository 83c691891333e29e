"""The JSON schema that a file's targets have in common, and the spelling that it allows."""

import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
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
MOST_ORDERS = 6  # of keys, each of which the grammar spells out
STRING_OR_SPACE = re.compile(r'("(?:[^"\\]|\\.)*")|\s+')
LONGEST_INDENT = 16
# A field is closed to new values only on strong evidence: each value recurs, and often on average.
LEAST_OF_EACH, LEAST_ON_AVERAGE = 5, 20
QUOTED_SHARE = 0.98  # for a schema that is not tight, and bars the few values that are no quotes


def are_objects(targets: Sequence[Any]) -> bool:
    """Whether nearly all targets are JSON objects."""
    sample = seeded_sample(targets, ROWS_THAT_SHOW_THE_KIND, 0)
    return mostly([_object(target) is not None for target in sample])


def tidied(target: Any) -> Any:
    """A JSON object without the escapes and white space that a constraint bars. Any other target as it is."""

    def respelled(found: re.Match[str]) -> str:
        if found[1] is None:
            _, line_end, indent = found[0].replace("\r", "").rpartition("\n")
            return f"\n{indent[:LONGEST_INDENT]}" if line_end else " "
        text = json.dumps(json.loads(found[1]), ensure_ascii=False) if "\\" in found[1] else found[1]
        # Half of a surrogate pair has no other spelling than its escape.
        return text.replace("\x7f", "\\u007f").encode(errors="backslashreplace").decode()

    return target if _object(target) is None else STRING_OR_SPACE.sub(respelled, target.strip())


def target_schema(
    targets: Sequence[Any], inputs: Sequence[str] = (), inference: "Inference | None" = None
) -> JsonSchema | None:
    """A schema that allows the `tidied` targets, or None unless all are JSON objects.

    A field whose values all quote their rows' `inputs` must do so.
    """
    values = [_object(target) for target in targets]
    if not values or None in values:
        return None
    schema = (inference or Inference()).schema(list(map(_with_quotes, values, inputs)) or values)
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


def _string_schema(values: Sequence[str], quoted_share: float) -> Schema:
    counts = Counter(map(str, values))
    few = 1 < len(counts) <= min(MOST_CHOICES, len(values) / LEAST_ON_AVERAGE)
    if few and min(counts.values()) >= LEAST_OF_EACH:
        return {"type": "string", "enum": sorted(counts), "x-from-rows": True}  # a release leaves these out
    quotes = sum(isinstance(value, Quote) for value in values)
    return dict(QUOTE) if quotes >= max(LEAST_ON_AVERAGE, quoted_share * len(values)) else {"type": "string"}


@dataclass(frozen=True)
class Inference:
    """Infers the schema of some values. A tight one also knows integers and the order of optional keys."""

    tight: bool = True

    def schema(self, values: Sequence[Any]) -> Schema:
        objects = [value for value in values if isinstance(value, dict)]
        lists = [value for value in values if isinstance(value, list)]
        options = self._objects(objects) if objects else []
        if lists:
            items = [item for each in lists for item in each]
            options.append({"type": "array", **({"items": self.schema(items)} if items else {})})
        kinds = set(map(type, values))
        for name in sorted({TYPES[kind] for kind in kinds if kind in TYPES}):
            if name == "string":
                options.append(self.string([value for value in values if isinstance(value, str)]))
            else:
                whole = self.tight and name == "number" and float not in kinds
                options.append({"type": "integer" if whole else name})
        return options[0] if len(options) == 1 else {"anyOf": options}

    def string(self, values: Sequence[str]) -> Schema:
        return _string_schema(values, 1 if self.tight else QUOTED_SHARE)

    def _objects(self, objects: Sequence[Mapping[str, Any]]) -> list[Schema]:
        """One schema for each order of the keys. A grammar keeps track of keys only by their order."""
        members = defaultdict(list)
        for each in objects:
            for key, value in each.items():
                members[key].append(value)
        lone = sum(len(values) == 1 for values in members.values())
        if len(members) > MOST_KEYS or (self.tight and lone > max(LEAST_ON_AVERAGE, len(members) / 2)):
            return [{"type": "object"}]
        schemas = {key: self.schema(values) for key, values in members.items()}
        for key in members if self.tight and len(objects) > 1 else ():
            schemas[key] |= {"x-one-row": True} if len(members[key]) == 1 else {}  # a release leaves it out
        written: list[Any] = sorted({tuple(each) for each in objects})
        leading = list(os.path.commonprefix(written))
        always = {key for key, values in members.items() if len(values) == len(objects)}
        if self.tight and (orders := _orders(written, MOST_ORDERS if always - set(leading) else 1)):
            return [_closed({key: schemas[key] for key in order}, always) for order in orders]
        alike = defaultdict(list)
        for key in sorted(members.keys() - set(leading)):
            alike[json.dumps(schemas[key])].append(escape_pattern(key))
        schema = _closed({key: schemas[key] for key in leading}, leading)
        if alike:
            schema["patternProperties"] = {f"^({'|'.join(k)})$": json.loads(s) for s, k in alike.items()}
        bounds = {"minProperties": len(always), "maxProperties": len(members)}
        return [schema | bounds if self.tight else schema]


def _closed(properties: Schema, required: Container[str]) -> Schema:
    keys = [key for key in properties if key in required]
    return {"type": "object", "properties": properties, "required": keys, "additionalProperties": False}


def _orders(written: Sequence[Sequence[str]], most: int) -> list[list[str]]:
    """Orders of keys, one of which each written order follows. Empty if that takes more than `most`."""
    orders: list[list[str]] = []
    while written and len(orders) < most:
        before: dict[str, list[str]] = {}
        others = []
        for keys in written:
            tried = {key: before.get(key, []) for key in (*before, *keys)}
            tried |= {key: sorted({*tried[key], earlier}) for earlier, key in pairwise(keys)}
            try:
                TopologicalSorter(tried).prepare()
                before = tried
            except CycleError:
                others.append(keys)
                if len(orders) + 1 == most:
                    return []
        orders.append(list(TopologicalSorter(before).static_order()))
        written = others
    return orders
