import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import openai
import pytest
from safetensors.numpy import save_file

import tunewright
from tests.label_files import label_rows, read_jsonl, with_threshold, write_csv, write_jsonl
from tunewright import InputError, calibrate_adapter, evaluate_models, load_adapter, train_adapter
from tunewright.adapters import models
from tunewright.adapters.store import read_adapter_record
from tunewright.operations.generate import generate_replies
from tunewright.tuned.model import TunedModel
from tunewright_publish import serve_adapters

ROWS = label_rows(range(400, 412))
HELPFUL = {"role": "system", "content": "You are a helpful assistant."}
TOOL = {"type": "function", "function": {"name": "f", "parameters": {"type": "object", "properties": {}}}}
SCHEMA = {
    "type": "object",
    "properties": {"ok": {"const": True}},
    "required": ["ok"],
    "additionalProperties": False,
}
WORDED_TASK = """
import random
from tunewright import Example, Task

class Worded(Task):
    def __init__(self, options, context):
        self.numbers = random.Random(context.settings.seed).sample(range(40), 40)

    def ask(self, text):
        return Example(text, [{"role": "user", "content": f"Say {text}."}], text)

    def examples(self, split):
        return [self.ask(str(n)) for n in (self.numbers[:30] if split == "train" else self.numbers[30:])]

    def rewards(self):
        return ["exact"]
"""


def user(text):
    return {"role": "user", "content": text}


def as_format(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}}


@pytest.fixture(scope="module")
def adapters(label_run, tmp_path_factory):
    """`half` accepts half of the rows. The others accept whatever their threshold holds for."""
    folder = tmp_path_factory.mktemp("adapters")
    with tunewright.load(label_run) as model:
        ranked = sorted(answer.confidence for answer in model.predict(ROWS))
    schema = tunewright.JsonSchema(SCHEMA | {"x-guidance": {"whitespace_flexible": False}}).to_json()
    return {
        "half": with_threshold(label_run, folder / "half", (ranked[5] + ranked[6]) / 2),
        "all": with_threshold(label_run, folder / "all", 1e-300),
        "prompted": with_threshold(label_run, folder / "prompted", 1e-300, system_prompt="Sort."),
        "json": with_threshold(label_run, folder / "json", 1e-300, constraint=schema),
    }


@pytest.fixture(scope="module")
def ask(adapters):
    with (
        serve_adapters(adapters, port=0) as server,
        openai.OpenAI(base_url=server.url, api_key="-") as client,
    ):
        yield lambda model, *messages, **more: client.chat.completions.create(
            model=model, messages=messages, **more
        )


@pytest.fixture(scope="module")
def worded_run(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("worded")
    (folder / "task.py").write_text(WORDED_TASK)
    train_adapter(folder / "run", task=f"{folder}/task.py:Worded", model=tiny_model, steps=1, seed=7)
    return folder / "run"


@pytest.mark.parametrize("name", ["half", "prompted"])
def test_every_command_gives_the_same_replies_and_accepts_the_same(cli, adapters, ask, tmp_path, name):
    adapter, file, texts = adapters[name], write_csv(tmp_path / "new.csv", ROWS), [r["text"] for r in ROWS]
    with tunewright.load(adapter) as model:
        expected = [(answer.text, answer.accepted) for answer in model.predict(texts)]
    assert sum(accepted for _, accepted in expected) == (6 if name == "half" else 12)

    assert [
        (r["prediction"], r["accepted"]) for r in read_jsonl(cli("predict", adapter, file).out)
    ] == expected
    served = [ask(name, user(text)) for text in texts]
    assert [(reply.choices[0].message.content, reply.accepted) for reply in served] == expected
    generated = [generate_replies(text, [adapter])["replies"][-1] for text in texts]
    assert [(reply["text"], reply["accepted"]) for reply in generated] == expected
    evaluate_models([adapter], data=file, out=tmp_path / "eval", rivals=["none"])
    played = [e for e in read_jsonl((tmp_path / "eval/episodes.jsonl").read_text()) if e["model"] == name]
    evaluated = {e["messages"][-2]["content"]: (e["messages"][-1]["content"], e["accepted"]) for e in played}
    assert [evaluated[text] for text in texts] == expected


@pytest.mark.parametrize("name", ["all", "prompted"])
@pytest.mark.parametrize(
    "opening",
    [[HELPFUL], [HELPFUL | {"role": "developer"}], [{"role": "system", "content": "Sort."}, HELPFUL]],
)
def test_another_system_message_never_reaches_the_model_and_nothing_is_accepted(adapters, ask, name, opening):
    plain, served = ask(name, user("401 b")), ask(name, *opening, user("401 b"))
    with tunewright.load(adapters[name]) as model:
        [answer] = model.predict([[*opening, user("401 b")]])
    assert (plain.accepted, served.accepted, answer.accepted) == (True, None, None)
    assert served.usage.prompt_tokens == plain.usage.prompt_tokens
    assert [served.confidence, answer.confidence] == pytest.approx([plain.confidence] * 2, abs=1e-5)


def test_a_system_prompt_in_a_row_is_treated_alike_by_predict_and_eval(cli, adapters, tmp_path):
    file = write_csv(tmp_path / "new.csv", [row | {"system": HELPFUL["content"]} for row in ROWS])
    assert {row["accepted"] for row in read_jsonl(cli("predict", adapters["all"], file).out)} == {None}
    evaluate_models([adapters["all"]], data=file, out=tmp_path / "eval", rivals=["none"])
    played = read_jsonl((tmp_path / "eval/episodes.jsonl").read_text())
    assert {(e["model"], e["messages"][0]["role"], e.get("accepted")) for e in played} == {
        ("base", "system", None),
        ("all", "user", None),
    }


@pytest.mark.parametrize(
    "more",
    [
        as_format({"enum": ["first", "second"]}),
        {"tools": [TOOL], "tool_choice": "required", "max_tokens": 8},
        {"tools": [TOOL], "max_tokens": 8},
        {"stop": ["c"]},
        {"temperature": 1},
    ],
)
def test_nothing_is_accepted_of_a_request_that_is_answered_in_another_way(ask, more):
    assert ask("all", user("401 b"), **more).accepted is None


def test_nothing_is_accepted_after_earlier_turns_that_calibration_never_saw(ask):
    assert (
        ask("all", user("400 a"), {"role": "assistant", "content": "first"}, user("401 b")).accepted is None
    )


def test_its_own_prompt_and_schema_are_no_difference(ask):
    assert ask(
        "prompted", {"role": "system", "content": [{"type": "text", "text": "Sort."}]}, user("1")
    ).accepted
    assert ask("json", user("1"), **as_format(dict(reversed(SCHEMA.items())))).accepted
    assert ask("json", user("1"), **as_format(SCHEMA | {"required": []})).accepted is None


def test_the_threshold_holds_for_the_system_prompts_that_it_was_calibrated_with(label_run, tmp_path):
    run = shutil.copytree(label_run, tmp_path / "run")
    calibrate_adapter(run, data=[row | {"system": HELPFUL["content"]} for row in label_rows(range(400, 500))])
    openings = [[HELPFUL], [], [{"role": "system", "content": "Answer in French."}]]
    with tunewright.load(run) as model:
        answers = model.predict([[*opening, user("451 b")] for opening in openings])
    assert [answer.accepted is None for answer in answers] == [False, False, True]


def test_an_adapter_that_learned_varied_system_prompts_gets_the_requests_own(tiny_model, tmp_path):
    rows = [row | {"system": f"Rule {n % 3}."} for n, row in enumerate(label_rows(range(40)))]
    train_adapter(
        tmp_path / "run", data=write_jsonl(tmp_path / "rows.jsonl", rows), model=tiny_model, steps=1
    )
    with TunedModel.open(tmp_path / "run") as tuned:
        assert tuned.messages(tuned.pose([HELPFUL, user("1 b")])) == [HELPFUL, user("1 b")]


def test_predicting_reads_the_weights_once(cli, adapters, tmp_path, monkeypatch):
    read, read_bytes = [], Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda path: read.append(path.name) or read_bytes(path))
    assert cli("predict", adapters["all"], write_csv(tmp_path / "new.csv", ROWS[:1])).code == 0
    assert read.count("adapter_model.safetensors") == 1


def test_the_record_is_read_without_the_weights(adapters, tiny_model, tmp_path):
    folder = shutil.copytree(
        adapters["all"], tmp_path / "copy", ignore=shutil.ignore_patterns("*.safetensors")
    )
    record = read_adapter_record(folder)
    assert (record.base_model, record.task, record.calibration.max_error) == (
        str(tiny_model),
        "dataset",
        0.05,
    )


def test_an_adapter_of_version_1_keeps_its_threshold_under_the_same_rules(adapters, tmp_path):
    file = shutil.copytree(adapters["all"], tmp_path / "old") / "tunewright.json"
    stored = json.loads(file.read_text())
    old = {
        key: stored[key] for key in ("settings", "constraint", "inputs", "calibration", "base_fingerprint")
    }
    file.write_text(json.dumps(old | {"format_version": 1}))
    with tunewright.load(file.parent) as model:
        plain, prompted = model.predict(["401 b", [HELPFUL, user("401 b")]])
    assert (plain.accepted, prompted.accepted) == (True, None)
    assert prompted.confidence == pytest.approx(plain.confidence, abs=1e-5)
    assert read_adapter_record(file.parent).calibration.base_fingerprint == stored["base_fingerprint"]


def test_a_text_and_a_chat_get_the_tasks_wording_once(worded_run):
    with TunedModel.open(worded_run) as tuned:
        for item in ("5", [user("5")], [user("Say 5.")], {"text": "5"}):
            assert tuned.messages(tuned.pose(item)) == [user("Say 5.")]


def test_without_the_task_that_words_its_requests_nothing_is_accepted(worded_run, tmp_path):
    settings = read_adapter_record(worded_run).settings | {"task": "uninstalled"}
    with tunewright.load(with_threshold(worded_run, tmp_path / "a", 1e-300, settings=settings)) as model:
        assert model.threshold is None


def test_an_evaluation_takes_the_seed_of_the_training(worded_run):
    result = evaluate_models([worded_run], rivals=["none"], max_tokens=2)
    assert (result["seed"], result["models"][-1]["n"], result["models"][-1]["trained_on"]) == (7, 10, 0)


@pytest.fixture
def own_base(tiny_model, label_run, tmp_path):
    """A calibrated adapter, and a copy of its base model that may be changed."""
    base, adapter = shutil.copytree(tiny_model, tmp_path / "base"), tmp_path / "adapter"
    calibrated = load_adapter(with_threshold(label_run, adapter, 1e-300))
    tunewright.save_adapter(replace(calibrated, base_model=str(base)), adapter)
    return base, adapter


def change_weights(base):
    weights = base / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-200_000] + bytes(200_000))


def test_a_base_whose_weights_changed_in_place_is_refused(own_base):
    base, adapter = own_base
    change_weights(base)
    for use in (tunewright.load, lambda source: evaluate_models([source]), TunedModel.open(adapter).load):
        with pytest.raises(InputError, match="not those that the adapter"):
            use(adapter)


def test_a_change_to_one_small_tensor_of_a_large_base_is_noticed(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    tensors = {"a": np.zeros(3_100_000, np.float32), "b": np.zeros(8, np.float32)}
    tensors["c"] = np.zeros(5_000_000, np.float32)
    save_file(tensors, tmp_path / "model.safetensors")
    base = models.find_model(str(tmp_path))
    recorded, of_version_1 = base.weights_hash(), base.fingerprint()
    assert base.may_be(None, recorded) and base.may_be(None, of_version_1)
    save_file(tensors | {"b": np.ones(8, np.float32)}, tmp_path / "model.safetensors")
    assert not base.may_be(None, recorded)


def test_the_recorded_template_is_used(own_base):
    base, adapter = own_base
    with tunewright.load(adapter) as model:
        before = model.predict(ROWS)
    template = base / "chat_template.jinja"
    template.write_text("Some new opening words.\n" + template.read_text())
    with tunewright.load(adapter) as model:
        assert model.predict(ROWS) == before
    shutil.copy(template, adapter)
    with tunewright.load(adapter) as model:
        assert model.threshold is None


def test_the_recorded_revision_is_loaded(own_base, tiny_model, tmp_path, monkeypatch, request):
    base, adapter = own_base
    repo, old, new = tmp_path / "hub/models--some--model", "a" * 40, "b" * 40
    shutil.copytree(base, repo / "snapshots" / old)
    change_weights(shutil.copytree(base, repo / "snapshots" / new))
    (repo / "refs").mkdir()
    (repo / "refs/main").write_text(new)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    request.addfinalizer(models._download_config.cache_clear)
    with tunewright.load(adapter) as model:
        before = model.predict(ROWS)
    loaded = load_adapter(adapter)
    loaded.record.base_revision = old
    tunewright.save_adapter(replace(loaded, base_model="some/model"), adapter)
    with tunewright.load(adapter) as model:
        assert model.predict(ROWS) == before

    shutil.rmtree(repo / "snapshots" / old)
    models._download_config.cache_clear()
    with pytest.raises(InputError, match="not those that the adapter"):
        tunewright.load(adapter)
