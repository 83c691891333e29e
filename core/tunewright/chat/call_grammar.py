"""The grammar of a reply that may call tools: any text, then valid calls in the template's own form."""

import json
import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

from tunewright.base.errors import InputError
from tunewright.chat.calls import tool_call
from tunewright.chat.constraints import JsonSchema, ToolCalls
from tunewright.chat.dialect import TOOLS, USER, calling
from tunewright.chat.grammar import JSON_DEFAULTS, supported, unsupported
from tunewright.chat.template import Template

log = logging.getLogger(__name__)

JSON_ARGUMENTS = r'\{\s*"word":\s*"PROBE_WORD"\s*\}'
XML_ARGUMENTS = "<parameter=word>\nPROBE_WORD\n</parameter>\n"
FIRST_MARK = re.compile(r"\s*(<[^>]+>|\[[^\]]+\]|\S+)")
ANY_OBJECT = {"type": "object"}


@dataclass(frozen=True)
class CallForm:
    """What a template writes around a call's name and arguments."""

    before: str
    between: str
    after: str
    separator: str | None  # from one call's arguments to the next one's name
    is_xml: bool
    is_python: bool  # whether a list or an object is written as Python prints it, which no schema can hold


def call_form(template: Template, opening: str) -> CallForm | None:
    """It is found by having the template write calls. None if their arguments are neither JSON nor XML."""

    def parts(calls: int) -> list[str]:
        text = template.reply_text([USER, calling(*["PROBE_WORD"] * calls)], TOOLS).removeprefix(opening)
        for end in template.stop_tokens:
            text = text.removesuffix(template.decode([end]))
        return re.split(rf"probe\b|{JSON_ARGUMENTS}|{XML_ARGUMENTS}", text)

    one = parts(1)
    one[0] = one[0].rpartition("</think>")[2]
    if len(one) != 3 or not one[0].strip() or "probe" in one[2].lower():
        return None
    try:
        two = parts(2)
    except InputError:
        two = []
    listing = {"role": "assistant", "tool_calls": [tool_call("probe", {"word": ["a"]}, "probe0000")]}
    is_python = "['a']" in template.reply_text([USER, listing], TOOLS)
    return CallForm(
        one[0], one[1], one[2], two[2] if len(two) == 5 else None, "<function=" in one[0], is_python
    )


def call_grammar(constraint: ToolCalls, form: CallForm | None, template: Template, vocabulary: Any) -> str:
    """The grammar in llguidance's Lark."""
    if form is None:
        return "start: /(?s:.*)/"
    added = template.tokenizer.added_tokens_decoder
    special = {token.content: id for id, token in added.items() if vocabulary.is_special_token(id)}

    def literal(text: str) -> str:
        pieces = re.split(f"({'|'.join(map(re.escape, special))})", text) if special else [text]
        return " ".join(f"<[{special[p]}]>" if p in special else json.dumps(p) for p in pieces if p)

    rules: list[str] = []
    calls, arguments_of = [], partial(_xml, is_python=form.is_python) if form.is_xml else _json
    for index, (name, schema) in enumerate(constraint.functions.items()):
        if cause := unsupported(schema):
            _warn_once(f"Calls of '{name}' are not held to all of its schema ({cause}). Simplify it.")
        arguments = arguments_of(schema, f"f{index}", rules)
        calls.append(f"{json.dumps(name)} {literal(form.between)} {arguments}")
    if not calls:  # a log may hold calls and no list of tools
        arguments = arguments_of(ANY_OBJECT, "any", rules)
        calls = [f"/[A-Za-z0-9_.-]{{1,64}}/ {literal(form.between)} {arguments}"]
    found = FIRST_MARK.match(form.before)
    assert found is not None
    mark, rest = found[1], form.before[found.end() :]
    more = f"({literal(form.separator)} call)*" if form.separator else ""
    head = f"TEXT {literal(mark)}" if mark in special else "text_to_mark"
    start = (
        f"{literal(form.before)} calls" if constraint.must_call else f"TEXT | {head} {literal(rest)} calls"
    )
    return "\n".join(
        [
            f"start: {start}",
            f"calls: call {more} {literal(form.after)}",
            f"call: {' | '.join(calls)}",
            f"text_to_mark[lazy]: TEXT {json.dumps(mark)}",
            'parameter_text[lazy]: TEXT "\\n</parameter>\\n"',
            "TEXT: /(?s:.*)/",
            *rules,
        ]
    )


@lru_cache(256)
def _warn_once(text: str) -> None:
    log.warning(text)


def _resolved(part: Any, root: Mapping[str, Any]) -> Mapping[str, Any]:
    """A part of a schema, with the definition that it refers to in place of the reference."""
    if not isinstance(part, Mapping):
        return {}
    group, _, name = str(part.get("$ref", "")).removeprefix("#/").partition("/")
    definitions = root.get(group)
    if not (isinstance(definitions, Mapping) and isinstance(definitions.get(name), Mapping)):
        return part
    return {**definitions[name], **{key: value for key, value in part.items() if key != "$ref"}}


def _json(schema: Mapping[str, Any], name: str, rules: list[str]) -> str:
    """Add a rule for JSON that fits the schema. One that llguidance cannot follow keeps only its type."""
    if unsupported(schema):
        schema = {"type": schema["type"]} if schema.get("type") in ("object", "array") else {}
    rules.append(
        f"{name}: %json {json.dumps({**supported(JsonSchema(schema)), 'x-guidance': JSON_DEFAULTS})}"
    )
    return name


def _xml(schema: Mapping[str, Any], name: str, rules: list[str], is_python: bool) -> str:
    """A string stands bare between its tags, and any other value is JSON or, for a constant, Python."""
    if not (properties := schema.get("properties")):
        return '("<parameter=" /[^>\\n]+/ ">\\n" parameter_text)*'
    definitions = {key: schema[key] for key in ("$defs", "definitions") if key in schema}
    parameters = []
    for index, (key, inner) in enumerate(properties.items()):
        inner = _resolved(inner, schema)
        options = [inner, *(_resolved(each, schema) for each in inner.get("anyOf", ()))]
        kinds = {kind for each in options for kind in re.findall(r"\w+", str(each.get("type", "")))}
        if "enum" in inner:
            values = [json.dumps(str(value)) for value in inner["enum"]]
        elif "string" in kinds or not kinds or (is_python and kinds & {"array", "object"}):
            values = []
        else:
            values = [_json({**inner, **definitions}, f"{name}_{index}", rules)]
            values += ['"True" | "False"'] * ("boolean" in kinds) + ['"None"'] * ("null" in kinds)
        value = f'({" | ".join(values)}) "\\n</parameter>\\n"' if values else "parameter_text"
        opening = json.dumps(f"<parameter={key}>\n")
        parameters.append(f"({opening} {value}){'?' * (key not in schema.get('required', ()))}")
    return " ".join(parameters)
