import json

import pytest

from tunewright import Context, Episode, Example, InputError, Job, Settings, tool_call


@pytest.fixture
def grade(registry):
    def run(specs, reply, target=None, **options):
        specs = specs.split()
        options = {f"reward.{specs[0]}.{key}": value for key, value in options.items()}
        example = Example("1", [{"role": "user", "content": "Q"}], target, {"bonus": 2})
        message = reply if isinstance(reply, dict) else {"role": "assistant", "content": reply}
        episode = Episode(example, [*example.messages, message])
        with Context(Settings(task="echo", rewards=specs, options=options), registry) as context:
            context.wait(Job(context).rewards.grade([episode]))
        return episode.score

    return run


def calling(**arguments):
    return {"role": "assistant", "content": None, "tool_calls": [tool_call("f", arguments)]}


@pytest.mark.parametrize(
    ("spec", "reply", "target", "options", "value"),
    [
        ("exact", ' "Lost Card".\n', "lost card", {}, 1),
        ("exact", "<think>fee?</think>card", "card", {}, 1),
        ("exact", "card or fee", "card", {}, 0),
        ("exact", "C", "C++", {}, 0),
        ("exact", "", ".", {}, 0),
        ("exact", "Card", "card", {"strict": True}, 0),
        ("exact", '```json\n{"b":2,"a":1}\n```', '{"a": 1, "b": 2}', {}, 1),
        ("exact", calling(b=2, a=1), [{"name": "f", "arguments": {"a": 1, "b": 2}}], {}, 1),
        ("exact", calling(a=2), [{"name": "f", "arguments": {"a": 1}}], {}, 0),
        ("f1", "The cat, the cat!", "the cat sat", {}, 4 / 7),
        ("f1", "你好", "你们好", {}, 0.8),
        ("f1", "", "cat", {}, 0),
        ("final-number", "3 + 4, so she pays $1,200.00.", "600 * 2\n#### 1200", {}, 1),
        ("final-number", "\\boxed{\\frac{1}{2}}, in 3 steps", "0.5", {}, 1),
        ("final-number", "#### 18\nThat took 2 steps", "#### 18", {}, 1),
        ("final-number", "#### Step 2\nIt is 18", "#### 18", {}, 1),
        ("final-number", "It is 18, or maybe 19", "#### 18", {}, 0),
        ("final-number", "It is -5", "5", {}, 0),
        ("final-number", "Pages 3-5", "5", {}, 1),
        ("final-number", "9007199254740993", "9007199254740992", {}, 0),
        ("final-number", "No idea", "0", {}, 0),
        ("final-number", "3.14", "3.1416", {"tolerance": 0.01}, 1),
        ("final-number", "4", "four", {}, None),
        ("final-number", "It is 0,5", "5", {}, 0),
        ("final-number", "1,500", "1.5", {"decimal_mark": ","}, 1),
        ("final-number", "₹1,23,456", "123456", {}, 1),
        ("final-number", "CHF 1'200.50", "1200.5", {}, 1),
        ("final-number", "It takes 2 1/2 hours, or 2½.", "2.5", {}, 1),
        ("final-number", "It takes 2 1/2 hours", "2.5", {}, 1),
        ("final-number", "答案是－１２。", "-12", {}, 1),
        ("final-number", "الجواب ٣٫٥", "3.5", {}, 1),
        ("final-number", "About 6.02e23", "23", {}, 0),
        ("final-number", "0", "0.0000004", {}, 0),
        ("final-number", "The area is 12 cm^2.", "12", {}, 1),
        ("final-number", "She had $5 and now has $7.", "7", {}, 1),
        ("final-number", "So $3 + 4 = 7$.", "7", {}, 1),
        ("final-number", "3 + 4 = 7", "7", {}, 1),
        ("final-number", "Answer: **18**", "18", {}, 1),
        ("final-number", "18 eggs", "18", {}, 1),
        ("final-number", "18kg", "18", {}, 1),
        ("final-number", "<answer>18</answer>", "18", {}, 1),
        ("final-number", '{"a": 18}', "18", {}, 1),
        ("final-number", "18!", "18 h", {}, 1),
        ("final-number", "12 + 6", "18", {}, 0),
        ("final-number", "We need $12 \\times 6$.", "72", {}, 0),
        ("final-number", "So 18", "18", {}, 1),
        ("final-number", "#### 18 eggs in 2 days", "18", {}, 1),
        ("final-number", "\\boxed{18 \\text{ eggs}} in 2 days", "18", {}, 1),
        ("final-number", "\\boxed{The answer is 18}", "18", {}, 1),
        ("final-number", "\\[ \\boxed{45^\\circ} \\]", "45", {}, 1),
        ("final-number", "\\boxed{25\\%}", "25", {}, 1),
        ("exact", "«oui».", "Oui", {}, 1),
        ("exact", "हाँ।", "हाँ", {}, 1),
        ("exact", "102", "10²", {}, 0),
        ("exact", "b, a", '["a", "b"]', {"unordered": True}, 1),
        ("exact", "['b']", '["a", "b"]', {"unordered": True}, 0),
        ("f1", "दिन काम", "दान काम", {}, 0.5),
        ("f1", "ร้านเปิดทุกวัน", "ร้านปิดทุกวัน", {}, 14 / 17),
        ("length", "商店每天早上九点开门,晚上八点关门。", None, {"min": 8}, 1),
        ("regex", "So <a>1</a>", None, {"pattern": "<a>.*</a>"}, 1),
        ("regex", "So <a>1</a>", None, {"pattern": "<a>.*</a>", "full": True}, 0),
        ("regex", "<a>Yes</a>", "yes", {"pattern": "<a>(?P<answer>.*)</a>"}, 1),
        ("regex", "<a>No</a>", "yes", {"pattern": "<a>(?P<answer>.*)</a>"}, 0),
        ("json-schema", '{"a": 1}', None, {}, 1),
        ("json-schema", '{"a": NaN}', None, {}, 0),
        ("json-schema", "7", None, {}, 0),
        ("length", "a b c", None, {"max": 3}, 1),
        ("length", "a b c d e f", None, {"max": 3}, 0.5),
        ("length", " ", None, {}, 0),
    ],
)
def test_values(grade, spec, reply, target, options, value):
    assert grade(spec, reply, target, **options).value == pytest.approx(value)


def test_a_schema_file(grade, tmp_path):
    (file := tmp_path / "schema.json").write_text(json.dumps({"type": "object", "required": ["city"]}))
    assert grade("json-schema", '{"city": 1}', file=file).value == 1
    score = grade("json-schema", '{"town": 1}', file=file)
    assert (score.value, score.metrics["json"]) == (0, 1) and "city" in score.feedback
    file.write_text('{"type": "thing"}')
    with pytest.raises(InputError, match="is not a JSON Schema"):
        grade("json-schema", "{}", file=file)


def test_bad_options_and_a_missing_target_are_errors(grade):
    with pytest.raises(InputError, match="not a regular expression"):
        grade("regex", "a", pattern="(")
    with pytest.raises(InputError, match="-o target=COLUMN"):
        grade("exact", "a")


def test_a_weighted_mix_with_a_function_from_a_file(grade, tmp_path):
    (file := tmp_path / "mine.py").write_text(
        "def bonus(prompt, completion, row):\n    return row['bonus'] / (len(completion) - len(prompt))\n"
    )
    score = grade(f"exact@2 {file}:bonus@0.5", "abc", "abc")
    assert (score.value, score.metrics["reward_bonus"], score.metrics["accuracy"]) == (2.5, 1, 1)
    failed = grade(f"exact {file}:bonus", "a", "a")
    assert failed.value is None and "ZeroDivisionError" in failed.error
