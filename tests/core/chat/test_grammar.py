import json
from pathlib import Path
from typing import Literal

import pytest
from pydantic import UUID4, Base64Str, SecretStr, TypeAdapter

from tunewright import InputError, JsonSchema, Regex
from tunewright.chat.guides import Guides
from tunewright.chat.quotes import QUOTE, for_messages, is_quote
from tunewright.chat.template import load_template


def schema_of(kind):
    return TypeAdapter(kind).json_schema()


def record(names):
    return {"type": "object", "propertyNames": names, "additionalProperties": {"type": "integer"}}


UUID = "123e4567-e89b-42d3-a456-426614174000"
CLIENT_SCHEMAS = {
    "path": (schema_of(Path), "/a", 1),
    "secret": (schema_of(SecretStr), "a", 1),
    "bytes": (schema_of(bytes), "a", 1),
    "uuid4": (schema_of(UUID4), UUID, UUID.replace("-4", "-1")),
    "base64": (schema_of(Base64Str), "YQ==", "a b"),
    "literal keys": (schema_of(dict[Literal["a", "b"], int]), {"b": 1}, {"c": 1}),
    "record": (record({"type": "string"}), {"x": 1}, {"x": "1"}),
    "keys by pattern": (record({"type": "string", "pattern": "^[0-9]+$"}), {"7": 1}, {"x": 1}),
    "starts with": ({"type": "string", "format": "starts_with", "pattern": "^ab.*"}, "abc", "b"),
    "duration": ({"type": "string", "format": "duration", "pattern": r"^P(?=\d).*$"}, "P3D", "soon"),
    "overlap": ({"oneOf": [{"type": "string"}, {"type": "string", "maxLength": 1}]}, "ab", 1),
    "decimal": ({"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}, "-1.50", "-."),
    "not unique": ({"type": "array", "uniqueItems": False}, [1, 1], 1),
    "a field named format": ({"properties": {"format": {"const": 1}}}, {"format": 1}, {"format": 2}),
}


@pytest.fixture(scope="module", params=[[], ["<think>", "</think>", "<b>"]], ids=["plain", "added tokens"])
def guides(request, tiny_model):
    template = load_template(tiny_model)
    template.tokenizer.add_tokens(request.param)
    return Guides(template)


@pytest.mark.parametrize("case", CLIENT_SCHEMAS)
def test_the_schemas_of_pydantic_and_zod_compile_and_still_constrain(guides, case):
    schema, right, wrong = CLIENT_SCHEMAS[case]
    before = json.dumps(schema)
    assert guides.allows(JsonSchema(schema), json.dumps(right))
    assert not guides.allows(JsonSchema(schema), json.dumps(wrong))
    assert json.dumps(schema) == before


def test_a_set_is_refused_with_the_remedy(guides):
    with pytest.raises(InputError, match=r"uniqueItems.*Use a list"):
        guides.start(JsonSchema(schema_of(set[int])))


@pytest.mark.parametrize(
    ("field", "said"),
    [({"type": "array", "uniqueItems": True}, "Use a list"), ({"pattern": "^(?=a)a$"}, "looks ahead")],
)
def test_the_field_that_cannot_be_compiled_is_named(guides, field, said):
    inner = {"properties": {"name": {"type": "string"}, "desks": field}}
    schema = {"properties": {"ticket": {"$ref": "#/$defs/Ticket"}}, "$defs": {"Ticket": inner}}
    with pytest.raises(InputError, match=f"The field 'desks' .*{said}"):
        guides.start(JsonSchema(schema))


@pytest.mark.parametrize(
    ("constraint", "reply"),
    [
        (Regex("<think>[a-zé]{3}</think>(yes|no)"), "<think>abé</think>no"),
        (JsonSchema({"enum": ["<b>"]}), '"<b>"'),
        (JsonSchema({"type": "string"}), '"a <b> c"'),
    ],
)
def test_a_reply_may_hold_added_tokens_as_they_were_taught(guides, constraint, reply):
    guide, template = guides.start(constraint), guides.template
    for token in [*template.encode_continuation(reply), template.end_of_turn]:
        assert guide.forced()[:1] in ([], [token]) and guide.mask()[token // 8] >> token % 8 & 1
        guide.advance(token)
    assert not guide.failure


def test_a_string_holds_no_control_token(guides):
    assert not guides.allows(JsonSchema({"type": "string"}), '"a<|im_start|>"')


def quotes(guides, schema, message, value):
    held = for_messages(JsonSchema(schema), [{"role": "user", "content": message}])
    return guides.allows(held, json.dumps(value, ensure_ascii=False))


@pytest.mark.parametrize(
    "beside", [{"description": "Where to"}, {"pattern": "^[A-Z]"}, {"type": ["string", "null"]}]
)
def test_a_quote_holds_beside_other_keywords(guides, beside):
    allowed = [v for v in ("Oslo", "Olso", "to", None) if quotes(guides, QUOTE | beside, "Fly to Oslo", v)]
    assert allowed == ["Oslo", *["to"] * ("pattern" not in beside), *[None] * ("type" in beside)]


@pytest.mark.parametrize(
    ("message", "right", "wrong"),
    [
        ("我想订明天去北京的机票", "北京", "南京"),
        ("明日iPhoneを東京で買う", "iPhone", "Phone"),
        ("一二三四五六七八九十" * 3, "一二三四五六七八九十" * 3, "十九"),
        ("ฉันอยากไปภูเก็ตพรุ่งนี้", "ภูเก็ต", "ตาก"),
    ],
)
def test_a_script_without_spaces_is_quoted_by_character(guides, message, right, wrong):
    assert is_quote(right, message) and quotes(guides, QUOTE, message, right)
    assert not is_quote(wrong, message) and not quotes(guides, QUOTE, message, wrong)
