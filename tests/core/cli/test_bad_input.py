"""Each mistake gives one message and exit 2, before any weights load and before anything is written."""

import json

import pytest

ROW = {"agent": "Nova", "history": [{"speaker": "Ann", "text": "hi Nova"}], "action": "RESPOND"}


@pytest.fixture
def refused(cli, tmp_path, monkeypatch):
    def load(self, model):
        pytest.fail("weights were loaded")

    monkeypatch.setattr("tunewright_backends.torch.backend.TorchBackend.load", load)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        outcome = cli(*arguments, "--out", "out")
        assert (outcome.code, outcome.out) == (2, "")
        assert outcome.err.count("Error:") == 1 and "Traceback" not in outcome.err
        assert not (tmp_path / "out").exists()
        return outcome.err

    return run


def test_a_missing_file(refused, tiny_model):
    assert "nowhere.jsonl" in refused(
        "train", "--task", "should-respond", "--data", "nowhere.jsonl", "--model", tiny_model
    )
    assert "nowhere.toml does not exist" in refused("run", "nowhere.toml")
    assert "runs/nowhere" in refused("eval", "--adapter", "./runs/nowhere")


def test_an_unknown_name(refused):
    assert "'nobody/no-such-model'" in refused("train", "--task", "echo", "--model", "nobody/no-such-model")
    assert "Did you mean 'should-respond'" in refused("train", "--task", "shouldRespond")
    assert "Did you mean 'quickstart'" in refused("run", "quikstart")


@pytest.mark.parametrize(
    ("top", "stage", "meant"),
    [("modle = 'x'", "", "model"), ("", "stesp = 3", "steps"), ("options.test_row = 3", "", "test_rows")],
)
def test_a_mistyped_recipe_key(refused, tmp_path, top, stage, meant):
    (tmp_path / "r.toml").write_text(f"task = 'should-respond'\n{top}\n[[stages]]\nkind = 'sft'\n{stage}\n")
    assert f"Did you mean '{meant}'" in refused("run", "r.toml")


def test_a_bad_label(refused, tmp_path, tiny_model):
    (tmp_path / "rows.jsonl").write_text(f"{json.dumps(ROW)}\n{json.dumps(ROW | {'action': 'REPLY'})}\n")
    message = refused("train", "--task", "should-respond", "--data", "rows.jsonl", "--model", tiny_model)
    assert all(part in message for part in ("rows.jsonl", "line 2", "'REPLY'", "RESPOND, IGNORE, STOP"))


def test_an_adapter_for_another_base_model(echo_run, refused, tiny_model, tiny_models):
    other = tiny_models("qwen2")
    for command in (["eval", "--adapter"], ["train", "--from"]):
        message = refused(*command, echo_run, "--model", other)
        assert tiny_model in message and other in message


def test_a_limit_that_cuts_off_every_answer(refused, tiny_model):
    message = refused("train", "--task", "echo", "--model", tiny_model, "--max-tokens", 8)
    assert "cuts every answer off" in message
