import json

import pytest

from tunewright import load_template
from tunewright.chat.guides import Guides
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
