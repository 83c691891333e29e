import json
import shutil

import pytest

from tunewright import InputError, load_adapter, run_recipe, train_adapter
from tunewright.records.run import RunRecord
from tunewright.records.split import read_split
from tunewright.testing import echo_registry, make_tiny_model
from tunewright.train.training import Training


@pytest.fixture(scope="module")
def given(tmp_path_factory):
    """Keywords under which SFT chooses another rate than its default."""
    model = make_tiny_model(tmp_path_factory.mktemp("small") / "model", initializer_range=0.02)
    return {"task": "echo", "model": model, "limit": 4, "epochs": 2, "registry": echo_registry()}


@pytest.fixture
def stopped(given, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Training, "log", lambda *_: 1 / 0)
        train_adapter(tmp_path / "run", **given)
    return tmp_path / "run"


def rate(run):
    return json.loads((run / "metrics.jsonl").read_text().splitlines()[0])["lr"]


def test_the_record_holds_what_was_given_and_what_was_used(given, tmp_path):
    first = train_adapter(tmp_path / "first", rank=2, **given)
    assert first.record["stages"][0]["given"] == {"limit": 4, "epochs": 2, "rank": 2}
    assert first.record["config"]["stages"][0]["lr"] == rate(first.folder) == pytest.approx(2e-4)
    second = train_adapter(tmp_path / "second", start=first, **given)
    assert second.record["config"]["stages"][0]["rank"] == load_adapter(second).rank == 2


def test_a_resumed_stage_keeps_its_choice_and_a_repeated_one_chooses_again(given, stopped, tiny_model):
    record = RunRecord.find(stopped)
    record.stage("sft").chosen["lr"] = 5e-4
    record.write(stopped / "run.json")
    assert rate(train_adapter(stopped, resume=True, **given).folder) == pytest.approx(5e-4)
    again = run_recipe(
        stopped, stopped.parent / "b", overrides={"model": tiny_model}, registry=echo_registry()
    )
    assert rate(again.folder) == pytest.approx(1e-3)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"lr": 1e-3}, "sft.lr was 0.0002 and is now 0.001"),
        ({"limit": None}, "sft.limit was 4 and is now not"),
    ],
)
def test_an_option_that_is_added_or_dropped_is_a_change(given, stopped, change, said):
    with pytest.raises(InputError, match=said):
        train_adapter(stopped, resume=True, **given | change)


@pytest.mark.parametrize(("name", "read"), [("run.json", RunRecord.find), ("split.json", read_split)])
def test_a_later_or_damaged_record_is_refused(label_run, tmp_path, name, read):
    values = json.loads((label_run / name).read_text())
    (tmp_path / name).write_text(json.dumps(values | {"format_version": 3}))
    with pytest.raises(InputError, match="format 3.*Upgrade Tunewright"):
        read(tmp_path)
    (tmp_path / name).write_text(json.dumps(values | {"stages": 1, "test": 1}))
    with pytest.raises(InputError, match=f"{name} is damaged"):
        read(tmp_path)


def test_an_evaluation_without_out_is_kept_where_publish_and_runs_find_it(cli, label_run, tmp_path):
    left_out = shutil.ignore_patterns("evaluations", "eval.json")
    run = shutil.copytree(label_run, tmp_path / "runs/a", ignore=left_out)
    publish = "publish", run, tmp_path / "release", "--publisher", "folder", "--base-model", "a/b", "--json"
    assert "not been evaluated" in cli(*publish).err
    assert cli("eval", "--adapter", run, "--metric", "none-such").code == 2
    assert not list(run.glob("evaluations/*"))

    cli("eval", "--adapter", run, "--rival", "none", "--limit", 2)
    outcome = cli("eval", "--adapter", run, "--rival", "none", "--json")

    [_, report] = sorted(run.glob("evaluations/*/report.html"))
    assert str(report) in outcome.err
    assert cli(*publish).json["evidence"] == outcome.json["conclusion"]["verdict"] == "better"
    assert [entry["conclusion"] for entry in cli("runs", run.parent, "--json").json] == [
        outcome.json["conclusion"]
    ]
