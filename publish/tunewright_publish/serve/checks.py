"""Whether a fallback's answer is what the request asked for. The schema is a client's, so time is bounded."""

import json
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any

import jsonschema
from llguidance import LLTokenizer
from referencing import Registry

from tunewright import Choices, InputError, JsonSchema, Regex, Reply
from tunewright.base.text import fold_answer, fold_label
from tunewright.chat.constraints import Constraint, ToolCalls
from tunewright.chat.grammar import compile_matcher
from tunewright.dataset import Shape
from tunewright.play.json_values import read_json
from tunewright_publish.serve.structure import Structure

BYTES = LLTokenizer("byte")
LONGEST_CHECK = 0.5  # seconds of CPU time; nested alternatives can take exponentially long
Keyword = Callable[[Any, Any, Any, Any], Any]


def fitted(reply: Reply, structure: Structure, stops: Sequence[str]) -> Reply | None:
    """The reply as the adapter would have written it, or None if it is not an answer to the request."""
    if reply.finish != "stop":
        return None
    text, calls = reply.text, reply.tool_calls
    if (
        structure.forced or structure.must_call
    ) and not calls:  # a model without tools writes the call as the adapter does
        with suppress(ValueError):
            if call := structure.read_call(json.dumps(read_json(text))):
                text, calls = "", [(call[0], json.dumps(call[1], ensure_ascii=False))]
    if calls:
        schemas = structure.functions
        fit = all(name in schemas and _fitted_text(given, JsonSchema(schemas[name])) for name, given in calls)
        return replace(reply, text=text, tool_calls=calls) if fit else None
    constraint = structure.text
    if isinstance(constraint, Choices):  # a stop text may cut a label short
        cut = [label.partition(stop)[0].strip() for label in constraint.labels for stop in stops]
        constraint = Choices([*constraint.labels, *cut])
    if not text or structure.must_call:
        return None
    answer = _fitted_text(text, constraint)
    return replace(reply, text=answer) if answer else None


def respelled(reply: Reply, shape: Shape) -> Reply:
    """The reply as the shape writes it, if that is the same answer: `4.0` as `4`, or labels in order."""
    if not shape.fits(reply.text):
        return reply
    written = shape.write(shape.value(reply.text))
    return replace(reply, text=written) if shape.agree(written, reply.text) else reply


def _fitted_text(text: str, constraint: Constraint | None) -> str | None:
    if constraint is None or isinstance(constraint, ToolCalls):
        return text
    if isinstance(constraint, Choices):
        if text in constraint.labels:
            return text
        labels = {fold_label(label): label for label in constraint.labels}
        return labels.get(fold_answer(text, labels))
    if isinstance(constraint, Regex):
        return text if _matches(constraint, text) else None
    with suppress(Exception):  # jsonschema raises all kinds of errors for a malformed schema
        if _validator(constraint.schema).is_valid(value := read_json(text)):
            return json.dumps(value, ensure_ascii=False)
    return None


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
    if isinstance(value, str) and not _matches(form, json.dumps(value, ensure_ascii=False)):
        yield jsonschema.ValidationError("The text does not have the format.")


def _pattern_properties(validator: Any, patterns: Any, value: Any, level: Any) -> Iterator[Any]:
    for name, inner in value.items() if isinstance(value, dict) else ():
        for pattern in patterns:
            if _search(pattern, name):
                yield from validator.descend(inner, patterns[pattern])


def _search(pattern: str, text: str) -> bool:
    return _matches(JsonSchema({"type": "string", "pattern": pattern}), json.dumps(text, ensure_ascii=False))


def _matches(constraint: JsonSchema | Regex, text: str) -> bool:
    """llguidance takes linear time. A pattern that it lacks, such as a look-ahead, is not checked."""
    if (compiled := _compiled(constraint)) is None:
        return True
    matcher = compiled.deep_copy()
    return bool(matcher.consume_tokens(list(text.encode(errors="replace"))) and matcher.is_accepting())


@lru_cache(256)
def _compiled(constraint: JsonSchema | Regex) -> Any:
    with suppress(InputError):
        return compile_matcher(constraint, BYTES)
