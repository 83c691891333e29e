import json

import pytest

from tunewright.chat.guides import Guides
from tunewright.chat.quotes import QUOTE, for_messages
from tunewright.chat.template import load_template
from tunewright_tasks.dataset.shapes import target_schema

VALUES = [
    {
        "kind": "ab"[n % 2],
        **dict(
            list({"a.b": n, "c (d)": [f"é{n}"], "e": {"f": None}}.items())[:: 1 if n % 3 else -1][: n % 4]
        ),
    }
    for n in range(60)
]


@pytest.mark.parametrize("style", [{"ensure_ascii": False}, {"separators": (",", ":")}, {"indent": 2}])
def test_the_schema_allows_every_target_as_it_is_written_and_no_other_field(tiny_model, style):
    guides, targets = Guides(load_template(tiny_model)), [json.dumps(value, **style) for value in VALUES]
    schema = target_schema(targets)
    assert [target for target in targets if not guides.allows(schema, target)] == []
    for wrong in ({"kind": "z"}, {"kind": "a", "axb": 1}, {"a.b": 1}, {"kind": "a", "a.b": "1"}):
        assert not guides.allows(schema, json.dumps(wrong, **style))


def test_there_is_none_unless_every_target_is_a_bare_object():
    assert target_schema(['{"a": 1}', '```json\n{"a": 1}\n```']) is None and target_schema([]) is None


def test_a_field_that_quotes_its_inputs_must_quote_the_message(tiny_model):
    guides, inputs = Guides(load_template(tiny_model)), [f"Fly to City {n}, now" for n in range(60)]
    values = [{"to": [f"City {n}"], "part": f"ity {n}", "some": f"{n if n % 9 else -n}"} for n in range(60)]
    schema = target_schema([json.dumps(value) for value in values], inputs)
    free = {"type": "string"}
    assert schema.schema["properties"] == {
        "to": {"type": "array", "items": QUOTE},
        "part": free,
        "some": free,
    }

    def allows(message, city):
        reply = json.dumps({"to": [city], "part": "", "some": ""}, ensure_ascii=False)
        return guides.allows(for_messages(schema, [{"role": "user", "content": message}]), reply)

    message = 'Go to "São  Tomé" (a.s.a.p.)\nor C:\\new #1 & [x]'
    for quote in ("São  Tomé", '"São', "(a.s.a.p.)\nor", "C:\\new #1 & [x]", "Go"):
        assert allows(message, quote)
    for other in ("Sao", "São Tomé", "Tom", " to", "Go São", "aXs", ""):
        assert not allows(message, other)
    assert allows("word " * 201, "anything") and allows(" ", "anything")
