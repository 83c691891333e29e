"""What a run writes holds no secret, and is open to no one who cannot read its rows."""

import json
import os
import stat

import httpx2
import pytest

from tests.label_files import label_rows, write_csv, write_jsonl
from tunewright import JudgeOptions, Plugin, Reply, train_adapter
from tunewright.base.secrets import without_secrets
from tunewright.providers.http import CompatibleProvider
from tunewright.providers.provider import HttpOptions, Role

URL = "https://ann:hunter2@judge.invalid/v1?api-version=1&key=opensesame"


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


@pytest.fixture
def judge(registry):
    class Judge:
        async def complete(self, messages):
            return Reply(json.dumps({"reasoning": "It fits.", "score": 1, "label": "first"}))

    registry.add("judge", Plugin("fake", lambda options, context: Judge(), JudgeOptions))
    return "--judge", "fake:model"


def modes(*paths):
    files = [file for path in paths for file in [path, *path.rglob("*")] if file.is_file()]
    return {stat.S_IMODE(file.stat().st_mode) for file in files if file.name != ".lock"}


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o644])
def test_files_of_rows_are_no_wider_than_their_source(cli, label_run, judge, tmp_path, mode):
    data = write_csv(tmp_path / "rows.csv", label_rows(range(2000, 2004)))
    texts = write_jsonl(tmp_path / "texts.jsonl", [{"text": "1 b"}])
    for file in (data, texts):
        file.chmod(mode)
    commands = {
        "evaluation": ["eval", "--adapter", label_run, "--data", data, "--rival", "none"],
        "episodes.jsonl": ["rollout", "--adapter", label_run, "--data", data],
        "ranked.jsonl": ["rank", tmp_path / "episodes.jsonl", *judge],
        "labelled.jsonl": ["data", "label", texts, "--labels", "first,second", *judge],
        "converted.jsonl": ["data", "convert", data],
        "predicted.csv": ["predict", label_run, data],
    }
    for name, command in commands.items():
        outcome = cli(*command, "--out", tmp_path / name)
        assert (outcome.code, modes(tmp_path / name)) == (0, {mode}), f"{name}: {outcome.err}"


def test_a_release_of_a_private_run_follows_the_umask(cli, tiny_model, tmp_path):
    (data := write_csv(tmp_path / "rows.csv", label_rows(range(20)))).chmod(0o600)
    publish = f'repo = "{tmp_path}/release", publisher = "folder", allow_unproven = true, base_model = "a/b"'
    stages = f'stages = [{{kind = "sft", steps = 1}}, {{kind = "publish", {publish}}}]'
    (tmp_path / "recipe.toml").write_text(f'data = "{data}"\nmodel = "{tiny_model}"\n{stages}')
    assert cli("run", tmp_path / "recipe.toml", "--out", tmp_path / "run").code == 0
    assert modes(tmp_path / "run/split.json", tmp_path / "run/adapter/trained_rows.txt") == {0o600}
    assert modes(tmp_path / "release") == {0o644}


@pytest.mark.parametrize(
    ("given", "stored"),
    [
        (URL, "https://***@judge.invalid/v1?api-version=1&key=***"),
        ("http://token@localhost:8000/v1", "http://***@localhost:8000/v1"),
        ("https://ann:p@ss@a.invalid/v1?k=a=b", "https://***@a.invalid/v1?k=***"),
        (f"https://a.invalid/sk-{'x' * 24}/v1", "https://a.invalid/***/v1"),
        (f"https://a.invalid/{'a1' * 16}/v1", "https://a.invalid/***/v1"),
        ("http://localhost:8000/v1", "http://localhost:8000/v1"),
    ],
)
def test_only_the_secret_parts_of_an_address_are_hidden(given, stored):
    values = {"options": {"backend.url": given}, "error": f"{given} is down", "system_prompt": given}
    hidden = {"options": {"backend.url": stored}, "error": f"{stored} is down", "system_prompt": given}
    assert without_secrets(values) == hidden


def test_a_secret_in_an_address_reaches_no_file_listing_or_tracker(
    cli, registry, judge, tiny_model, tmp_path
):
    class Tracker:
        def start(self, run):
            told.append(json.dumps(run.config))

        def log(self, stage, step, metrics):
            pass

    told = []
    registry.add("tracker", Plugin("spy", lambda options, context: Tracker()))
    train_adapter(tmp_path / "other", task="echo", model=tiny_model, steps=1, registry=registry)
    train = "train", "--task", "echo", "--model", tiny_model, "--steps", 1, "--out", tmp_path / "run"
    flags = *judge, "--judge-url", URL, "--reward", "judge", "--tracker", "spy", "--json"
    told += [cli(*train, *flags).out, cli("runs", tmp_path, "--json").out]
    told += [file.read_text() for file in (tmp_path / "run").rglob("*.json")]
    assert all("judge.invalid" in text for text in told[:3])
    assert not [text for text in told if "hunter2" in text or "opensesame" in text]

    assert cli(*train, *flags, "--resume").code == 0
    evaluate = "eval", "--adapter", tmp_path / "run", "--limit", 1, "--rival", "none"
    assert "was not stored. Give --judge-url again" in cli(*evaluate).err
    assert cli(*evaluate, "--judge-url", URL).code == 0


def test_an_error_that_quotes_the_address_loses_its_secrets():
    path = f"/{'a1' * 16}/v1?key=opensesame"
    options = HttpOptions(model="m", role=Role("judge", f"http://judge.invalid{path}"))
    response = httpx2.Response(500, json={"error": {"message": f"No route for {path}"}})
    said = str(CompatibleProvider(options, "--judge-url", None, "KEY").error(response))
    assert said == "the server at http://judge.invalid/***/v1 answered HTTP 500: No route for [address]"
