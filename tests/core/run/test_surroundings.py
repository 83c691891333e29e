"""A run outlives appended rows, a moved project, and a disk that fills up."""

import json
import resource
import shutil
from pathlib import Path
from unittest.mock import Mock

import pytest

from tunewright import Context, Job, Settings, load_adapter, train_adapter
from tunewright.tuned.settings import trained_settings
from tunewright_backends.torch.backend import TorchBackend

TRAIN = ("train", "--data", "data/rows.csv", "--model", "model", "--steps", "1", "--rank", "1")


def rows(numbers):
    return "".join(f"ticket {n},{'abc'[n % 3]}\n" for n in numbers)


def append(numbers):
    with Path("data/rows.csv").open("a") as file:
        file.write(rows(numbers))


def sides(run):
    """The texts on each side, as the commands that take the run's adapter see them."""
    with Context(Settings(**trained_settings(run, {}))) as context:
        job = Job(context)
        return {side: {e.row["text"] for e in job.examples(side)} for side in ("train", "validation", "test")}


def evaluated(cli, run):
    out = f"evaluation-{len(list(Path().glob('evaluation-*')))}"
    result = cli("eval", "--adapter", run, "--max-tokens", "1", "--out", out, "--json").json
    assert [model["trained_on"] for model in result["models"] if "trained_on" in model] == [0]
    lines = Path(out, "episodes.jsonl").read_text().splitlines()
    return {json.loads(line)["example"]["row"]["text"] for line in lines}


@pytest.fixture
def project(tmp_path, tiny_model, monkeypatch):
    """The working directory: a project with its data and its base model. `project()` moves it."""
    (tmp_path / "project/data").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "project")
    shutil.copytree(tiny_model, "model")
    Path("data/rows.csv").write_text("text,label\n" + rows(range(100)))

    def move():
        (tmp_path / "elsewhere").mkdir()
        monkeypatch.chdir((tmp_path / "project").rename(tmp_path / "elsewhere/renamed"))

    return move


def test_after_rows_are_appended_and_the_project_is_moved_eval_uses_the_old_test_rows(cli, project):
    assert cli(*TRAIN, "--out", "runs/first").code == 0
    before = sides("runs/first")
    append(range(100, 131))
    project()
    assert evaluated(cli, "runs/first") == before["test"] and len(before["test"]) == 10
    assert sides("runs/first/checkpoints/sft-step-000001")["validation"] == before["validation"]
    Path("other.csv").write_text("text,label\n" + rows(range(500, 506)))
    other = cli("eval", "--adapter", "runs/first", "--data", "other.csv", "--rival", "tfidf", "--json").json
    assert other["rival_rows"] == len(before["train"])
    assert cli("generate", "--adapter", "runs/first", "--max-tokens", "1", "ticket").code == 0
    assert cli("run", "evaluation-0", "--resume").code == 0


def test_new_runs_keep_every_row_on_its_side_and_hold_out_their_share_of_new_rows(cli, project):
    assert cli(*TRAIN, "--out", "runs/z").code == 0
    first = sides("runs/z")
    append(range(100, 200))
    project()
    assert "runs/z held out stay held out" in cli(*TRAIN, "--out", "runs/y").err
    second = sides("runs/y")
    append([200])
    assert cli(*TRAIN, "--out", "runs/x").code == 0
    assert cli("train", "--from", "runs/y", "--steps", "1", "--out", "../far/away").code == 0
    for later in (sides("runs/x"), sides("../far/away")):
        assert all(first[side] < second[side] <= later[side] for side in first)
        assert [len(texts) for texts in later.values()] == [171, 10, 20]
    assert len(load_adapter("runs/x").trained_rows) == 171
    train_adapter("runs/other", data="data/rows.csv", model="model", steps=1, split_seed=1)
    assert not first["test"] <= sides("runs/other")["test"]


def test_rows_keep_their_sides_when_the_file_is_sorted_relabelled_or_gains_a_copy(cli, project):
    assert cli(*TRAIN, "--out", "run").code == 0
    before = sides("run")
    copy = f"{min(before['test']).upper()},a\n"
    Path("data/rows.csv").write_text("text,label\n" + copy + rows(range(99, -1, -1)).replace(",c", ",a"))
    assert sides("run") == before | {"test": before["test"] | {copy[:-3]}}


def test_an_adapter_without_its_run_is_still_evaluated_on_no_trained_row(cli, project):
    assert cli(*TRAIN, "--out", "run").code == 0
    before = sides("run")
    shutil.copytree("run/adapter", "whole")
    shutil.copytree("run/adapter", "alone", ignore=shutil.ignore_patterns("split.json"))
    append(range(100, 131))
    assert sides("alone")["test"] == before["test"]
    Path("data/rows.csv").write_text("text,label\n" + rows(range(130, -1, -1)))
    assert sides("whole")["test"] == before["test"]
    assert len(test := sides("alone")["test"]) == 13 and not test & before["train"]


def test_a_run_that_is_moved_alone_finds_its_data_at_the_recorded_path(cli, project, tmp_path):
    assert cli(*TRAIN, "--out", "runs/first").code == 0
    before = sides("runs/first")
    assert sides(shutil.move("runs/first", tmp_path)) == before


def test_a_copied_project_reads_its_own_files_and_resumes(cli, project, tmp_path, monkeypatch):
    Path("mine.py").write_text("def short(completion): return len(completion)")
    Path("recipe.toml").write_text(
        'data = "data/rows.csv"\nmodel = "model"\nrewards = ["exact", "mine.py:short@0.1"]\n'
        'stages = [{kind = "sft", steps = 1, rank = 1}, {kind = "eval", max_tokens = 1}]'
    )
    with monkeypatch.context() as patch:
        patch.setattr("tunewright.evaluate.stage.EvalStage.run", Mock(side_effect=KeyboardInterrupt))
        assert cli("run", "recipe.toml", "--out", "runs/a").code == 130
    monkeypatch.chdir(copy := shutil.copytree(".", tmp_path / "copy"))
    assert cli("run", "runs/a", "--resume").code == 0
    settings = trained_settings("runs/a", {})
    paths = [settings["data"], settings["model"], settings["rewards"][1]]
    assert paths == [f"{copy}/{name}" for name in ("data/rows.csv", "model", "mine.py:short@0.1")]


@pytest.mark.parametrize("command", [["eval"], ["train", "--method", "grpo", "--out", "run"]])
def test_prompts_that_are_too_long_are_found_before_any_weights_load(cli, project, monkeypatch, command):
    monkeypatch.setattr(TorchBackend, "load", None)
    Path("long.csv").write_text("text,label\n" + rows(range(12)).replace("ticket", "t" * 9000))
    result = cli(*command, "--data", "long.csv", "--model", "model")
    assert result.code == 2 and "prompts are too long for the model, which reads 8,192 tokens" in result.err


@pytest.fixture
def full_disk():
    """From here on the system refuses to write more than 200 bytes to any file."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    yield lambda size=200: resource.setrlimit(resource.RLIMIT_FSIZE, (size or limits[0], limits[1]))
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize(
    "line",
    [
        "train --data data/rows.csv --model model --steps 1 --out new",
        "eval --adapter {run} --limit 2",
        "rollout --adapter {run} --limit 4 --max-tokens 1 --out new.jsonl",
        "data convert data/rows.csv --out new.jsonl",
        "data generate --limit 9 --out new.jsonl",
        "export {run} --format peft --out new",
        "export {run} --format merged --out new",
        "export {run} --format gguf --out new.gguf",
        "publish {run} new --publisher folder --allow-unproven --base-model a/b",
        "new-plugin new",
    ],
)
def test_a_full_disk_gives_one_clear_message(cli, project, echo_run, full_disk, line):
    full_disk()
    result = cli(*line.format(run=echo_run).split())
    full_disk(None)
    assert (result.code, result.err.count("Error:")) == (1, 1) and "Error: The disk is full." in result.err
    assert not Path("new.gguf").exists() and (line.startswith("train") or not any(Path().glob("new/**/*.*")))


def test_exporting_to_the_working_folder_fills_it(cli, echo_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert cli("export", echo_run, "--format", "peft", "--out", ".").code == 0
    assert Path("adapter_config.json").is_file()
    assert cli("export", echo_run, "--format", "mlx", "--out", ".").code == 2
