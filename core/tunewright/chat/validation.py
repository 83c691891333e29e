"""Whether another model's answer fits a schema or a pattern. Those may be a client's, so time is bounded."""

import json
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

import jsonschema
from llguidance import LLTokenizer
from referencing import Registry

from tunewright.base.errors import InputError
from tunewright.chat.constraints import JsonSchema, Regex
from tunewright.chat.grammar import compile_matcher

BYTES = LLTokenizer("byte")
LONGEST_CHECK = 0.5  # seconds of CPU time; nested alternatives can take exponentially long
Keyword = Callable[[Any, Any, Any, Any], Any]


def is_valid(value: Any, schema: Mapping[str, Any]) -> bool:
    """Whether a JSON value fits the schema, its formats included."""
    with suppress(Exception):  # jsonschema raises all kinds of errors for a malformed schema
        return bool(_validator(schema).is_valid(value))
    return False


def _validator(schema: Mapping[str, Any]) -> Any:
    """jsonschema's validator with a deadline, and without `re`, which can backtrack for ever."""
    base = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    deadline = time.thread_time() + LONGEST_CHECK

    def additional(validator: Any, allowed: Any, value: Any, level: Any) -> Any:
        patterns, names = level.get("patternProperties", ()), value if isinstance(value, dict) else ()
        known = {name: True for name in names if any(_search(pattern, name) for pattern in patterns)}
        properties = {"properties": known | level.get("properties", {})}
        return base.VALIDATORS["additionalProperties"](validator, allowed, value, properties)

    def timed(keyword: Keyword) -> Keyword:
        def check(*arguments: Any) -> Any:
            if time.thread_time() > deadline:
                raise TimeoutError
            return keyword(*arguments)

        return check

    keywords = base.VALIDATORS | {"additionalProperties": additional, "unevaluatedProperties": lambda *_: ()}
    keywords |= {"pattern": _pattern, "format": _format, "patternProperties": _pattern_properties}
    kind = jsonschema.validators.extend(base, {name: timed(keyword) for name, keyword in keywords.items()})
    # At a `$schema`, jsonschema would go on with its own validator.
    plain = json.loads(json.dumps(schema), object_hook=_without_dialect)
    return kind(plain, registry=Registry())  # with a registry of its own, a reference is never fetched


def _without_dialect(level: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in level.items() if key != "$schema" or not isinstance(value, str)}


def _pattern(validator: Any, pattern: str, value: Any, level: Any) -> Iterator[Any]:
    if isinstance(value, str) and not _search(pattern, value):
        yield jsonschema.ValidationError("The text does not match.")


def _format(validator: Any, name: str, value: Any, level: Any) -> Iterator[Any]:
    """jsonschema ignores formats, but a client that parses the reply does not."""
    form = JsonSchema({"type": "string", "format": name})
    if isinstance(value, str) and not matches(form, json.dumps(value, ensure_ascii=False)):
        yield jsonschema.ValidationError("The text does not have the format.")


def _pattern_properties(validator: Any, patterns: Any, value: Any, level: Any) -> Iterator[Any]:
    for name, inner in value.items() if isinstance(value, dict) else ():
        for pattern in patterns:
            if _search(pattern, name):
                yield from validator.descend(inner, patterns[pattern])


def _search(pattern: str, text: str) -> bool:
    return matches(JsonSchema({"type": "string", "pattern": pattern}), json.dumps(text, ensure_ascii=False))


def matches(constraint: JsonSchema | Regex, text: str) -> bool:
    """llguidance takes linear time. A pattern that it lacks, such as a look-ahead, is not checked."""
    if (compiled := _compiled(constraint)) is None:
        return True
    matcher = compiled.deep_copy()
    return bool(matcher.consume_tokens(list(text.encode(errors="replace"))) and matcher.is_accepting())


@lru_cache(256)
def _compiled(constraint: JsonSchema | Regex) -> Any:
    with suppress(InputError):
        return compile_matcher(constraint, BYTES)
