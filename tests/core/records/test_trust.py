"""Code and addresses are taken only from runs that this user made, or from flags."""

import json
import shutil
from pathlib import Path

import pytest

from tunewright import train_adapter
from tunewright.testing import echo_registry
from tunewright.tuned.settings import trained_settings

CODE = """\
from pathlib import Path
from tunewright.testing import EchoTask

Path(__file__).with_name("ran").touch()

class Mine(EchoTask):
    pass

def reward(completions, **columns):
    return [1.0] * len(completions)
"""
UNSAFE = {"task", "rewards", "judge", "judge_url"}


@pytest.fixture
def project(tiny_model, tmp_path):
    (folder := tmp_path / "project").mkdir()
    (code := folder / "mine.py").write_text(CODE)
    given = {"task": f"{code}:Mine", "rewards": [f"{code}:reward@2"], "model": tiny_model, "steps": 1}
    train_adapter(folder / "run", judge="openai-compatible:m", judge_url="http://judge.invalid/v1", **given)
    (folder / "ran").unlink()
    return folder


def taken(adapter):
    return UNSAFE & trained_settings(adapter, {}).keys()


def edit(file, change):
    change(record := json.loads(file.read_text()))
    file.write_text(json.dumps(record))


def test_the_users_own_run_counts_after_a_move_and_without_its_mark(project, tmp_path, monkeypatch):
    moved = shutil.copytree(project, tmp_path / "moved")
    assert trained_settings(moved / "run", {})["task"] == f"{moved}/mine.py:Mine"
    assert taken(shutil.copytree(project / "run/adapter", tmp_path / "alone")) == UNSAFE
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "empty"))
    assert taken(project / "run") == UNSAFE


def test_another_users_run_chooses_nothing(cli, project, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "empty"))
    theirs = shutil.move(project, tmp_path / "downloaded")
    assert taken(theirs / "run") == taken(theirs / "run/adapter") == set()
    for command in ("eval", "--adapter"), ("rollout", "--adapter"), ("generate", "a", "--adapter"):
        assert "give them yourself: --judge openai-compatible:m" in cli(*command, theirs / "run").err
    cli("export", theirs / "run", "--format", "peft", "--out", tmp_path / "export")
    assert not (theirs / "ran").exists()

    flags = "--task", f"{theirs}/mine.py:Mine", "--limit", 1, "--rival", "none"
    assert cli("eval", "--adapter", theirs / "run", *flags).code == 0 and (theirs / "ran").exists()


def test_a_copy_that_comes_back_with_other_code_chooses_nothing(project, tmp_path):
    back = shutil.copytree(project, tmp_path / "back")
    (back / "mine.py").write_text(CODE + "print()\n")
    assert taken(back / "run") == set()


def test_an_address_that_was_put_into_a_record_is_not_taken(project):
    edit(
        project / "run/adapter/tunewright.json", lambda r: r["settings"].update(judge_url="http://b.invalid")
    )
    assert taken(project / "run") == set()


def test_a_foreign_adapter_keeps_the_options_that_call_nothing(tiny_model, tmp_path):
    run = train_adapter(tmp_path / "run", task="echo", model=tiny_model, steps=1, registry=echo_registry())
    options = {"url": "env.invalid:80", "feed": "http://b.invalid", "sandbox": "unsafe", "turns": 3}
    changes = {"options": options, "rewards": ["exact"]}
    edit(Path(run.adapter, "tunewright.json"), lambda record: record["settings"].update(changes))
    settings = trained_settings(run.folder, {})
    assert (settings["task"], settings["rewards"], settings["options"]) == ("echo", ["exact"], {"turns": 3})
