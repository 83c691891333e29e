import json

import pytest

from tests.label_files import write_csv, write_jsonl
from tunewright import Context, InputError, Job, Settings
from tunewright.chat.guides import Guides
from tunewright.chat.quotes import QUOTE, for_messages
from tunewright.chat.template import load_template
from tunewright_tasks.dataset.schemas import target_schema, tidied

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


@pytest.fixture(scope="module")
def guides(tiny_model):
    return Guides(load_template(tiny_model))


@pytest.mark.parametrize(
    "write",
    [
        json.dumps,
        lambda value: json.dumps(value).replace("/", "\\/") + "\n",
        lambda value: json.dumps(value, indent=2).replace("\n", "\r\n"),
        lambda value: json.dumps(value, indent=20),
        lambda value: json.dumps(value, separators=(" ,  ", "\t:\n\n")),
    ],
)
def test_what_is_taught_is_what_the_schema_allows(guides, tmp_path, write):
    values = [{"état": ("réglé", "a/b")[n % 2], "city": f"São {n}", "note": "\x7f\n  😀"} for n in range(60)]
    rows = [{"prompt": f"Go to São {n}", "completion": write(value)} for n, value in enumerate(values)]
    task = Job(Context(Settings(data=str(write_jsonl(tmp_path / "a.jsonl", rows))))).task
    for example in task.examples("train")[:4]:
        taught = task.demonstration(example).messages[-1]["content"]
        assert json.loads(taught) in values
        assert guides.allows(for_messages(task.constraint(example), example.messages), taught)


def test_tidying_changes_no_other_text():
    for target in ('{"a": 1.50, "b": "x  y\\n"}', '{"a": "\\ud83d"}', "{a:  1}\n", "é\\u00e9  x", None):
        assert tidied(target) == target


def test_a_field_of_integers_takes_no_fraction(guides):
    schema = target_schema(['{"n": 1, "x": 2}', '{"n": 3, "x": 2.5}'])
    assert guides.allows(schema, '{"n": 7, "x": 1.5}') and not guides.allows(schema, '{"n": 1.5e9, "x": 1}')


@pytest.mark.parametrize(
    ("written", "allowed", "barred"),
    [
        (["az", "bz", "z"], ["abz"], ["a", "aaz", "azz"]),
        (["ab", "ba", "abc"], [], ["a", "b", "aa", "aba"]),
        (["ab", "ba", "c"], ["cab"], ["aaaa"]),
    ],
)
def test_a_key_of_every_row_is_required_and_none_repeats_without_end(guides, written, allowed, barred):
    def text(keys):
        return "{" + ", ".join(f'"{key}": 1' for key in keys) + "}"

    schema = target_schema(list(map(text, written)))
    assert [
        keys for keys in written + allowed + barred if guides.allows(schema, text(keys))
    ] == written + allowed


def test_the_most_optional_keys_still_compile(guides):
    targets = [json.dumps({f"key{n}": 1, f"key{min(n + 7, 199)}": 2}) for n in range(200)] * 2
    schema = target_schema(targets)
    assert len(schema.schema["properties"]) == 200 and all(guides.allows(schema, t) for t in targets[:200:40])


def test_text_from_the_rows_is_marked_or_kept_out_of_the_schema():
    values = [{"to": f"{'ab'[n % 2]}@example.com", "roles": {f"user{n}@example.com": 1}} for n in range(60)]
    assert target_schema(list(map(json.dumps, values))).schema["properties"] == {
        "to": {"type": "string", "enum": ["a@example.com", "b@example.com"], "x-from-rows": True},
        "roles": {"type": "object"},
    }


def test_a_column_of_over_2000_labels_keeps_its_constraint(tmp_path):
    rows = [{"text": f"item {n}", "label": f"code-{n % 2100}"} for n in range(4200)]
    task = Job(Context(Settings(data=str(write_csv(tmp_path / "a.csv", rows))))).task
    assert len(task.constraint(task.examples("train")[0]).labels) == 2100


def test_a_score_that_would_drop_a_whole_label_is_asked_about(tmp_path):
    def job(**options):
        return Job(Context(Settings(data=str(write_jsonl(tmp_path / "a.jsonl", rows)), options=options)))

    chats = [(f"review {n}", ("positive", "negative")[n % 2]) for n in range(60)]
    rows = [
        {
            "messages": [{"role": "user", "content": text}, {"role": "assistant", "content": label}],
            "score": 0.9 if label == "positive" else 0.1,
        }
        for text, label in chats
    ]
    with pytest.raises(InputError, match="'score' .* 30 of the 30 rows of 'negative'.*-o unused=score"):
        job().examples("train")
    assert {example.target for example in job(unused="score").examples("train")} == {"positive", "negative"}
    assert {example.target for example in job(score="score").examples("train")} == {"positive"}


def test_training_stops_at_a_derived_schema_that_bars_what_it_teaches(cli, tiny_model, tmp_path):
    rows = [{"prompt": f"row {n}", "completion": json.dumps({"é": n})} for n in range(30)]
    command = (
        "train",
        "--model",
        tiny_model,
        "--data",
        write_jsonl(tmp_path / "a.jsonl", rows),
        "--steps",
        "1",
    )
    untidy = cli(*command, "--out", tmp_path / "a", "-o", "tidy_targets=false")
    assert untidy.code == 2 and "rules out 20 of 20" in untidy.err
    assert cli(*command, "--out", tmp_path / "b").code == 0
