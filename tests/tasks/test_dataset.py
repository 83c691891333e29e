import json

import pytest

from tunewright import Context, Job, Settings, load_adapter
from tunewright.train.encoding import weighted_rows
from tunewright_backends.torch.backend import TorchBackend


@pytest.fixture
def write(tmp_path):
    def save(rows, name="rows.jsonl"):
        (tmp_path / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
        return tmp_path / name

    return save


@pytest.fixture
def train(cli, tiny_model, tmp_path):
    return lambda *more: cli("train", "--model", tiny_model, "--out", tmp_path / "run", "--data", *more)


def test_labels_are_learned_and_proved_on_rows_that_were_held_out(cli, train, write, tmp_path):
    data = write({"text": f"{n} {'ab'[n % 2]}", "label": ["x", "y"][n % 2]} for n in range(100, 300))
    trained = train(data, "--steps", "60", "--lr", "3e-3", "-o", "system_prompt=S")
    assert "Estimated memory" in trained.err and "Estimated time" in trained.err
    assert load_adapter(tmp_path / "run").record.system_prompt == "S"

    result = cli("eval", "--adapter", tmp_path / "run", "--json").json
    tuned = result["models"][1]
    assert (result["metric"], result["comparisons"][0]["verdict"]) == ("accuracy", "better")
    assert (tuned["n"], tuned["trained_on"], result["baselines"][0]["metrics"]["accuracy"]) == (20, 0, 0.5)
    assert tuned["metrics"]["macro_f1"] > 0.9
    assert "was trained on" in cli("eval", "--adapter", tmp_path / "run", "--data", data, "--limit", "9").err


@pytest.mark.parametrize(
    ("answer", "metric", "reward"),
    [
        ("So it is {n} in all.\n#### {n}", "accuracy", "final-number"),
        ("{n}", "accuracy", "final-number"),
        ("City {n}", "accuracy", "exact"),
        ("A long answer, which takes {n} words or so to give.", "f1", "f1"),
    ],
)
def test_the_reward_fits_the_answers(write, answer, metric, reward):
    data = write({"question": str(n), "answer": answer.format(n=n)} for n in range(20))
    task = Job(Context(Settings(data=str(data)))).task
    assert (task.metric, task.rewards()) == (metric, [reward])


def test_plain_text_is_evaluated_by_its_likelihood(cli, train, write, tmp_path):
    data = write({"text": f"la la la {n}"} for n in range(100))
    assert train(data, "--steps", "5", "--lr", "3e-3").code == 0
    result = cli("eval", "--adapter", tmp_path / "run", "--json").json
    assert (result["metric"], result["comparisons"][0]["verdict"]) == ("logprob", "better")
    assert not result["models"][1]["same_as_base"]


def test_dpo_learns_to_prefer_the_chosen_reply(cli, train, write, tmp_path):
    def reply(letter, n):
        return " ".join([letter] * 7 + [str(n)])

    data = write({"prompt": str(n), "chosen": reply("z", n), "rejected": reply("a", n)} for n in range(100))
    assert train(data, "--method", "dpo", "--steps", "8", "--lr", "3e-3", "--validate-every", "8").code == 0
    validations = map(json.loads, (tmp_path / "run/validation.jsonl").read_text().splitlines())
    assert [line["preferred"] for line in validations] == pytest.approx([0, 1])
    result = cli("eval", "--adapter", tmp_path / "run", "--max-tokens", "2", "--json").json
    base, tuned = (model["metrics"]["preferred"] for model in result["models"])
    assert result["metric"] == "preferred" and base < tuned == 1


def test_grpo_trains_on_prompts_alone(train, write, tmp_path):
    data = write({"prompt": str(n), "letter": "e"} for n in range(20))
    assert "--method grpo" in train(data).err
    assert "--reward" in train(data, "--method", "grpo").err
    (tmp_path / "mine.py").write_text("def near(completion, row): return completion < row['letter']")
    grpo = ["--method", "grpo", "--steps", "2", "--max-tokens", "3", "--reward", f"{tmp_path}/mine.py:near"]
    assert train(data, *grpo, "--json").json["run"]["stages"][0]["status"] == "done"


def test_a_bad_row_stops_training_before_the_model_loads(train, write, tmp_path, monkeypatch):
    data = write({"instruction": str(n), "output": {"a": 1} if n == 6 else "Yes"} for n in range(20))
    with monkeypatch.context() as patch:
        patch.setattr(TorchBackend, "load", None)
        result = train(data)
    assert result.code == 2 and f"{data}, line 7: field 'output'" in result.err
    assert not (tmp_path / "run").exists()
    assert "Skipped 1 bad row of 20" in train(data, "--skip-bad-rows", "--steps", "1").err


def trained_text(template, row):
    return template.decode([row.tokens[position] for position in row.targets])


def test_calls_schemas_and_results_survive_into_the_rows_of_sft_and_dpo(write, tiny_model):
    def call(arguments):
        return {"role": "assistant", "content": None, "tool_calls": [{"name": "f", "arguments": arguments}]}

    prompt = [{"role": "user", "content": "Hi"}, call({"n": 1}), {"role": "tool", "content": "RESULT"}]
    tools = [{"name": "f", "description": "SCHEMA"}]
    pairs = [
        {
            "prompt": prompt,
            "chosen": [call(form({"n": 2}))],
            "rejected": [call(form({"n": "x"}))],
            "tools": tools,
        }
        for form in (dict, json.dumps)
    ]
    context = Context(Settings(test_data=str(write(pairs)), model=tiny_model))
    job, template = Job(context), context.template()
    for method, replies in (("sft", ['{"n": 2}']), ("dpo", ['{"n": 2}', '{"n": "x"}'])):
        stage = context.build("stage", method, {})
        from_objects, from_text = (stage.rows(job, example) for example in job.examples("test"))
        assert [row.tokens for row in from_objects] == [row.tokens for row in from_text]
        for row, arguments in zip(from_objects, replies, strict=True):
            whole, trained = template.decode(row.tokens), trained_text(template, row)
            assert all(part in whole for part in ("SCHEMA", '"arguments": {"n": 1}', "RESULT"))
            assert f'"arguments": {arguments}' in trained and "RESULT" not in trained and "None" not in whole


def test_each_reply_is_trained_with_its_own_weight(write, tiny_model):
    turns = [
        message
        for text, weight in (("a", 0), ("b", 0.5), ("c", 1))
        for message in (
            {"role": "user", "content": "?"},
            {"role": "assistant", "content": text, "weight": weight},
        )
    ]
    job = Job(Context(Settings(test_data=str(write([{"messages": turns}])), model=tiny_model)))
    rows = weighted_rows(job.context.template(), job.task.demonstration(job.examples("test")[0]))
    weights = {trained_text(job.context.template(), row): row.weight for row in rows}
    assert weights == {"b<|im_end|>": 0.5, "c<|im_end|>": 1}
