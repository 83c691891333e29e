"""From a file to a report, a threshold and a served answer, with tiny models."""

import json
import re

import openai
import pytest

import tunewright
from tests.judge_server import Answer, judge_server
from tests.label_files import with_threshold, write_jsonl
from tunewright import Registry, tool_call, train_adapter
from tunewright.records.adapter import ReplacedPrompt
from tunewright.run.recipe import load_recipe
from tunewright_publish import serve_adapters
from tunewright_publish.serve.body import ChatBody
from tunewright_publish.serve.structure import read_structure

PARAMETERS = {"properties": {"to": {"enum": ["x", "y"]}}, "required": ["to"], "additionalProperties": False}
TOOLS = [{"type": "function", "function": {"name": "go", "parameters": PARAMETERS}}]
CALL = {"role": "assistant", "tool_calls": [tool_call("go", {"to": "x"})]}
TARGETS = {
    "labels": (["p", "q"], ["q"]),
    "score": (1.5, 4.0),
    "entities": ({"k": ["a"]}, {"j": ["b"]}),
    "calls": (CALL, {"role": "assistant", "content": "No."}),
}


def rows(shape, numbers):
    for n in numbers:
        text, target = f"{n} {'ab'[n % 2]}", TARGETS[shape][n % 2]
        chat = {"messages": [{"role": "user", "content": text}, target], "tools": TOOLS}
        yield chat if shape == "calls" else {"text": text, "output": target}


@pytest.fixture(scope="module")
def runs(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("shapes")

    def run(shape):
        if not (folder / shape).exists():
            data = write_jsonl(folder / f"{shape}.jsonl", rows(shape, range(100, 300)))
            train_adapter(folder / shape, data=data, model=tiny_model, steps=120, lr=5e-3)
        return folder / shape

    return run


@pytest.mark.parametrize(
    ("shape", "metric", "rival", "heading"),
    [
        ("labels", "micro_f1", "tfidf", "by label"),
        ("score", "mae", "tfidf", "Predicted against true scores"),
        ("entities", "entity_f1", "seen-spans", "by type"),
        ("calls", "accuracy", "nearest", "by function"),
    ],
)
def test_a_shape_is_evaluated_calibrated_and_predicted(cli, runs, tmp_path, shape, metric, rival, heading):
    result = cli("eval", "--adapter", runs(shape), "--limit", 6, "--out", tmp_path / "eval", "--json").json
    assert (result["metric"], result["lower_is_better"]) == (metric, shape == "score")
    assert result["models"][-1]["metrics"][metric] == (0 if shape == "score" else 1)
    assert rival in [entry["name"] for entry in result["baselines"]] and not result["failed_rivals"]
    assert result["rival_rows"] == 170 and heading in (tmp_path / "eval/report.html").read_text()

    new = write_jsonl(tmp_path / "new.jsonl", rows(shape, range(300, 320)))
    calibrate = ["calibrate", runs(shape), "--data", new, "--max-error", 0.3, "--json"]
    if shape == "score":
        assert "tolerance" in cli(*calibrate).err
        calibrate += ["--tolerance", 0.5]
    assert cli(*calibrate).json["error"] == 0
    with tunewright.load(runs(shape)) as model:
        [answer] = model.predict("402 a")
    values = {
        "labels": ["p", "q"],
        "score": 1.5,
        "entities": [{"type": "k", "text": "a", "start": 4, "end": 5}],
    }
    assert answer.accepted is not None
    if shape == "calls":
        assert [call["function"] for call in answer.value] == [CALL["tool_calls"][0]["function"]]
    else:
        assert answer.value == values[shape]
        asked = write_jsonl(tmp_path / "asked.jsonl", [{"text": "402 a"}])
        assert json.loads(cli("predict", runs(shape), asked).out)["prediction"] == values[shape]


def test_a_resumed_evaluation_keeps_the_adapters_shape(runs, tmp_path):
    data = write_jsonl(
        tmp_path / "a.jsonl", [{"text": f"{n} a", "output": 1 + n % 2} for n in range(400, 408)]
    )
    assert tunewright.evaluate_models(runs("score"), data=data, out=tmp_path / "e")["metric"] == "mae"
    with tunewright.Context(load_recipe(tmp_path / "e")) as context:
        assert tunewright.Job(context).task.shape.name == "score"


def test_offsets_are_those_of_the_cell_whose_accents_are_saved_apart(runs):
    with tunewright.load(runs("entities")) as model:
        [answer] = model.predict([{"text": (text := "4e\u03012 a")}])
    [span] = answer.value
    assert text[span["start"] : span["end"]] == span["text"]


def test_with_several_input_columns_an_entity_names_the_one_that_its_offsets_are_in(runs):
    with tunewright.load(runs("entities")) as model:
        tuned = model._tuned
        tuned.record.inputs["inputs"] = ["number", "word"]
        example = tuned.pose({"number": "402", "word": "  so a"})
        spans = tuned._value('{"k": ["a", "402", "z"]}', example)
    assert [(span["text"], span["column"], span["start"], span["end"]) for span in spans] == [
        ("402", "number", 0, 3),
        ("a", "word", 5, 6),
        ("z", None, None, None),
    ]


def test_the_report_marks_wrong_spans_as_text(cli, runs, tmp_path):
    data = write_jsonl(tmp_path / "a.jsonl", [{"text": "<i> 402 a", "output": {"k": ["<i>"]}}])
    assert cli("eval", "--adapter", runs("entities"), "--data", data, "--out", tmp_path / "eval").code == 0
    assert "<mark>&lt;i&gt;<small>missed k" in (tmp_path / "eval/report.html").read_text()


def cascade(run, folder, threshold, large, **record):
    adapter = with_threshold(run, folder / "tuned", threshold, **record)
    record = json.loads((adapter / "tunewright.json").read_text())
    record["calibration"]["forms"] = {}
    (adapter / "tunewright.json").write_text(json.dumps(record))
    return serve_adapters([adapter], port=0, fallback="openai-compatible:large", fallback_url=large.url)


def ask(server, model="tuned", **values):
    with openai.OpenAI(base_url=server.url, api_key="none", max_retries=0) as client:
        messages = [{"role": "user", "content": "402 a"}]
        return client.chat.completions.create(model=model, messages=messages, **values)


@pytest.mark.parametrize(("threshold", "to"), [(1e-9, "x"), (1.0, "y")])
def test_a_sure_call_stays_and_an_unsure_one_is_deferred(runs, tmp_path, threshold, to):
    with judge_server() as large, cascade(runs("calls"), tmp_path, threshold, large) as server:
        large.answers(Answer(calls=[("go", {"to": "y"})]))
        [call] = ask(server, tools=TOOLS).choices[0].message.tool_calls
    assert json.loads(call.function.arguments) == {"to": to}


@pytest.mark.parametrize(
    ("shape", "prompt"),
    [
        ("calls", {"tools": TOOLS, "tool_choice": "required"}),
        ("entities", {"response_format": {"type": "json_object"}}),
    ],
)
def test_a_distilled_adapter_answers_the_tools_or_format_that_it_replaces(runs, tmp_path, shape, prompt):
    replaces = ReplacedPrompt(**prompt)
    with judge_server() as large, cascade(runs(shape), tmp_path, 1e-9, large, replaces=replaces) as server:
        large.answers("Hello.")
        assert [ask(server, "large", **values).accepted for values in (prompt, {})] == [True, None]


@pytest.mark.parametrize(
    ("shape", "said", "given"), [("labels", '["Q","p"]', '["p", "q"]'), ("score", "4", "4.0")]
)
def test_the_fallbacks_answer_is_written_as_the_adapter_writes_it(runs, tmp_path, shape, said, given):
    with judge_server() as large, cascade(runs(shape), tmp_path, 1.0, large) as server:
        large.answers(said)
        assert ask(server).choices[0].message.content == given


def test_a_required_call_is_made_where_the_templates_calls_have_no_grammar(runs, monkeypatch):
    run = runs("calls")
    monkeypatch.setattr("tunewright.chat.guides.call_form", lambda *_: None)
    asked = {"messages": [{"role": "user", "content": "401 b"}], "tools": TOOLS, "tool_choice": "required"}
    with (
        serve_adapters({"tuned": run}, port=0) as server,
        openai.OpenAI(base_url=server.url, api_key="none", max_retries=0) as client,
    ):
        [call] = client.chat.completions.create(model="tuned", **asked).choices[0].message.tool_calls
    assert json.loads(call.function.arguments)["to"] in ("x", "y")


def test_a_strict_tool_is_held_to_its_schema_whatever_the_model_learned():
    strict = {"type": "function", "function": {"name": "stay", "parameters": PARAMETERS, "strict": True}}
    body = ChatBody(model="base", messages=[{"role": "user", "content": "Go."}], tools=[*TOOLS, strict])
    held = read_structure(body, [*TOOLS, strict], None).constraint.functions
    assert held == {"go": {"type": "object"}, "stay": {"type": "object"} | PARAMETERS}
    assert read_structure(body, TOOLS, None).constraint is None


def test_a_strict_tool_is_refused_if_no_grammar_can_hold_its_schema():
    parameters = {"type": "object", "properties": {"to": {"type": "array", "uniqueItems": True}}}
    tool = {"type": "function", "function": {"name": "stay", "parameters": parameters, "strict": True}}
    body = ChatBody(model="base", messages=[{"role": "user", "content": "Go."}], tools=[tool])
    with pytest.raises(tunewright.InputError, match="'stay' cannot be held .*uniqueItems"):
        read_structure(body, [tool], None)


OUTSIDE = """
from datetime import date
import re
from tunewright import Plugin, Regex, Score, hookimpl
from tunewright.dataset import Match, Shape

DAY = r"20[0-9]{2}-0[1-9]-[12][0-8]"

class Day(Shape):
    name, metric, lower_is_better = "day", "days_off", ("days_off",)

    @classmethod
    def recognize(cls, targets):
        return Match("they are dates") if all(re.fullmatch(DAY, str(t)) for t in targets.values) else None

    def constraint(self, training):
        return Regex(DAY)

    def value(self, reply, prompt=""):
        return date.fromisoformat(reply) if re.fullmatch(DAY, reply) else None

    def grade_text(self, reply, target):
        off = abs(((self.value(reply) or date.min) - self.value(target)).days)
        return Score(1 / (1 + off), {"days_off": off, "accuracy": not off})

@hookimpl
def register_shapes():
    return [Plugin("day", Day)]
"""


def test_an_outside_package_adds_a_shape(tiny_model, tmp_path, monkeypatch):
    (tmp_path / "day_shape.py").write_text(OUTSIDE)
    (info := tmp_path / "day_shape-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: day-shape\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[tunewright]\nday = day_shape\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert "day" in Registry.discover().names("shape")
    data = write_jsonl(
        tmp_path / "a.jsonl", [{"text": f"row {n}", "output": f"2030-01-1{n % 8}"} for n in range(30)]
    )
    assert tunewright.check_data(data)["shape"] == "day"
    run = train_adapter(tmp_path / "run", data=data, model=tiny_model, steps=1)
    result = tunewright.evaluate_models([run])
    assert (result["metric"], result["lower_is_better"]) == ("days_off", True)
    assert {"nearest", "commonest"} <= {entry["name"] for entry in result["baselines"]}
    with tunewright.load(run) as model:
        assert re.fullmatch(r"20\d\d", str(model.predict("row")[0].value.year))


@pytest.mark.parametrize(
    ("shape", "new"), [("labels", (["r", "s"], ["s"])), ("entities", ({"m": ["a"]}, {"n": ["b"]}))]
)
def test_training_on_with_other_rows_rules_out_no_reply_that_the_adapter_knew(runs, tmp_path, shape, new):
    data = write_jsonl(
        tmp_path / "new.jsonl",
        ({"text": f"{n} {'ab'[n % 2]}", "output": new[n % 2]} for n in range(300, 340)),
    )
    run = train_adapter(tmp_path / "run", data=data, start=runs(shape), steps=1, lr=1e-9)
    with tunewright.load(runs(shape)) as before, tunewright.load(run) as after:
        assert after.predict(["999 b"])[0].value == before.predict(["999 b"])[0].value
