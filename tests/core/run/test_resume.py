import errno
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from filelock import FileLock

from tunewright import Plugin, Ungraded, load_adapter, per_episode, train_adapter
from tunewright.cli import invoke
from tunewright.testing import EchoTask, echo_registry
from tunewright.train import checkpoints
from tunewright.train.checkpoints import Checkpoints
from tunewright_backends.torch.policy import TorchPolicy

POLICY = "tunewright_backends.torch.policy:TorchPolicy"
KILL_POINTS = {
    "before any checkpoint": (POLICY, "forward_backward", 2),
    "between checkpoints": (POLICY, "optim_step", 6),
    "in mid-save": ("tunewright.train.checkpoints", "write_json", 2),
    "while pruning": ("tunewright.train.checkpoints:Checkpoints", "prune", 3),
    "while the adapter is copied": ("shutil", "copytree", 1),
}


def lines(path):
    return [{k: v for k, v in json.loads(line).items() if k != "seconds"} for line in path.open()]


def assert_same_run(folder, unbroken):
    assert load_adapter(folder).digest() == load_adapter(unbroken).digest()
    assert lines(folder / "metrics.jsonl") == lines(unbroken / "metrics.jsonl")


def at_call(monkeypatch, owner, name, count, action):
    original, calls = getattr(owner, name), []

    def counted(*arguments, **keywords):
        calls.append(None)
        return (action() if len(calls) == count else None) or original(*arguments, **keywords)

    monkeypatch.setattr(owner, name, counted)
    return calls


def send(number):
    return lambda: signal.raise_signal(number)


@pytest.fixture(autouse=True)
def ctrl_c_works():
    """A shell starts background jobs with Ctrl-C ignored."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.fixture(scope="module")
def commands(tiny_model, tmp_path_factory):
    start = tmp_path_factory.mktemp("start") / "run"
    train_adapter(start, task="echo", model=tiny_model, steps=2, lr=3e-3, registry=echo_registry())
    common = ["train", "--task", "echo", "--model", tiny_model, "--steps", "10", "--checkpoint-every", "3"]
    common += ["--backend", "torch", "-o", "backend.device=cpu", "--limit", "14", "--batch-size", "4"]
    grpo = ["--method", "grpo", "--group-size", "3", "--from", str(start), "-o", "train.beta=0.1"]
    return {"sft": common, "grpo": common + grpo}


@pytest.fixture(scope="module")
def unbroken(commands, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    for method, command in commands.items():
        assert invoke([*command, "--out", str(folder / method)], echo_registry()) == 0
    return folder


@pytest.fixture(scope="module")
def killed(commands, tmp_path_factory):
    folder = tmp_path_factory.mktemp("killed")
    jobs = [
        ([*command, "--out", str(folder / method / name)], point)
        for method, command in commands.items()
        for name, point in KILL_POINTS.items()
    ]
    script = Path(__file__).with_name("killed_runs.py")
    done = subprocess.run([sys.executable, script, json.dumps(jobs)], capture_output=True, text=True)
    assert done.stdout.split() == [str(-signal.SIGKILL)] * len(jobs), done.stderr
    return folder


@pytest.mark.parametrize("point", KILL_POINTS)
@pytest.mark.parametrize("method", ["sft", "grpo"])
def test_a_killed_run_resumes_to_the_weights_of_an_unbroken_one(
    cli, commands, killed, unbroken, method, point
):
    out = killed / method / point
    if point == "in mid-save":
        assert list(out.glob("checkpoints/.*.partial/optimizer.safetensors"))
    with (out / "metrics.jsonl").open("a") as file:
        file.write('{"stage": "sft", "st')

    result = cli(*commands[method], "--out", out, "--resume")

    assert result.code == 0, result.err
    resumed = {
        "between checkpoints": 3,
        "in mid-save": 3,
        "while pruning": 9,
        "while the adapter is copied": 10,
    }
    assert (f"after step {resumed.get(point)} of 10" in result.err) == (point in resumed)
    assert_same_run(out, unbroken / method)
    assert sorted(path.name[-2:] for path in (out / "checkpoints").iterdir()) == ["09", "10"]


@pytest.mark.parametrize(
    ("method", "where", "count", "number", "saved"),
    [
        ("sft", "forward_backward", 6, signal.SIGINT, 5),
        ("sft", "optim_step", 5, signal.SIGTERM, 5),  # the step in hand is finished first
        ("grpo", "submit", 16 + 52, signal.SIGTERM, 4),  # the start is validated on 16 examples
    ],
)
def test_a_signal_saves_and_says_how_to_go_on(
    cli, commands, unbroken, tmp_path, monkeypatch, method, where, count, number, saved
):
    out = tmp_path / "run"
    at_call(monkeypatch, TorchPolicy, where, count, send(number))
    stopped = cli(*commands[method], "--out", out)

    assert stopped.code == 130
    assert f"saved up to step {saved}" in stopped.err and f"tunewright run {out} --resume" in stopped.err
    assert json.loads((out / "run.json").read_text())["status"] == "interrupted"
    assert "Add --resume" in cli(*commands[method], "--out", out).err
    assert f"after step {saved} " in cli("run", out, "--resume").err
    assert_same_run(out, unbroken / method)


@pytest.fixture
def stopped(cli, commands, tmp_path, monkeypatch):
    """An SFT run that stopped after step 7, with the checkpoints 6 and 7."""
    at_call(monkeypatch, TorchPolicy, "forward_backward", 8, send(signal.SIGINT))
    assert cli(*commands["sft"], "--out", tmp_path / "run").code == 130
    return tmp_path / "run"


def test_a_damaged_checkpoint_gives_way_to_the_one_before(cli, stopped, unbroken):
    os.truncate(stopped / "checkpoints/sft-step-000007/optimizer.safetensors", 1000)
    result = cli("train", "--out", stopped, "--resume")
    assert "is damaged" in result.err and "after step 6" in result.err
    assert_same_run(stopped, unbroken / "sft")


@pytest.mark.parametrize(
    "name", ["optimizer.safetensors", "progress.json", "adapter/trained_rows.txt", "adapter/tunewright.json"]
)
def test_one_changed_bit_in_any_file_of_a_checkpoint_is_noticed(stopped, caplog, name):
    file = stopped / "checkpoints/sft-step-000007" / name
    content = bytearray(file.read_bytes())
    content[content.index(b"0", len(content) // 2)] ^= 1
    file.write_bytes(content)
    assert len(Checkpoints(stopped / "checkpoints", "sft").latest().history) == 6
    assert f"{name} is not as it was saved" in caplog.text


def test_a_checkpoint_without_checksums_is_checked_for_what_no_training_gives(stopped):
    checkpoints = Checkpoints(stopped / "checkpoints", "sft")
    progress = json.loads((file := checkpoints.path(7) / "progress.json").read_text())
    file.write_text(json.dumps({k: v for k, v in progress.items() if k not in ("files", "checksum")}))
    assert len(checkpoints.latest().history) == 7
    optimizer = checkpoints.path(7) / "optimizer.safetensors"
    optimizer.write_bytes(optimizer.read_bytes()[:-20000] + bytes(20000))
    assert len(checkpoints.latest().history) == 6


def test_changed_settings_are_refused_with_the_difference(cli, commands, stopped, unbroken):
    before = (stopped / "run.json").read_bytes()
    result = cli(*commands["sft"], "--lr", "0.01", "--seed", "3", "--out", stopped, "--resume")
    assert result.code == 2
    assert "sft.lr was 0.001 and is now 0.01" in result.err and "seed was 0 and is now 3" in result.err
    assert (stopped / "run.json").read_bytes() == before

    harmless = ["--checkpoint-every", "1", "-o", "train.token_budget=4096"]
    assert cli(*commands["sft"], *harmless, "--out", stopped, "--resume").code == 0
    assert_same_run(stopped, unbroken / "sft")


def test_a_task_whose_examples_changed_is_refused(cli, stopped, monkeypatch):
    original = EchoTask.examples
    monkeypatch.setattr(EchoTask, "examples", lambda self, split: original(self, split)[1:])
    result = cli("train", "--out", stopped, "--resume")
    assert result.code == 2 and "not those that its checkpoint was trained on" in result.err


def test_changed_data_is_refused(cli, tiny_model, tmp_path, monkeypatch):
    data = tmp_path / "rows.csv"
    data.write_text("text,label\n" + "".join(f"row {n},{n % 2}\n" for n in range(20)))
    command = ["train", "--data", data, "--model", tiny_model, "--out", tmp_path / "run"]
    at_call(monkeypatch, TorchPolicy, "forward_backward", 2, send(signal.SIGINT))
    assert cli(*command).code == 130
    data.write_text(data.read_text().replace("row 7", "row 70"))
    result = cli(*command, "--resume")
    assert result.code == 2 and f"{data} has changed" in result.err


def test_a_second_process_is_refused(cli, commands, stopped):
    with FileLock(stopped / ".lock"):
        for extra in ([], ["--resume"]):
            result = cli(*commands["sft"], "--out", stopped, *extra)
            assert result.code == 2 and "Another process is using" in result.err


def test_the_folder_is_locked_while_the_run_lasts(cli, commands, tmp_path, monkeypatch):
    codes = []
    command = [*commands["sft"], "--out", str(tmp_path / "run"), "--resume"]
    at_call(monkeypatch, TorchPolicy, "optim_step", 1, lambda: codes.append(invoke(command, echo_registry())))
    assert (cli(*command).code, codes) == (0, [2])


def test_a_finished_run_is_left_as_it_is(cli, commands, unbroken, tmp_path):
    out = Path(shutil.copytree(unbroken / "sft", tmp_path / "run"))
    before = {path: path.stat().st_mtime_ns for path in out.rglob("*.*") if path.name != ".lock"}
    assert cli(*commands["sft"], "--out", out).code == 2
    assert "finished already" in cli(*commands["sft"], "--out", out, "--resume").err
    assert {path: path.stat().st_mtime_ns for path in before} == before


def test_a_full_disk_leaves_the_last_good_checkpoint(cli, commands, unbroken, tmp_path, monkeypatch):
    def no_room():
        raise OSError(errno.ENOSPC, "No space left on device")

    out = tmp_path / "run"
    at_call(monkeypatch, checkpoints, "write_atomic", 2, no_room)
    result = cli(*commands["sft"], "--out", out)
    assert result.code == 1 and "The disk is full" in result.err and "--resume" in result.err
    assert [path.name for path in (out / "checkpoints").iterdir()] == ["sft-step-000003"]
    assert cli("train", "--out", out, "--resume").code == 0
    assert_same_run(out, unbroken / "sft")


def test_a_non_finite_loss_leaves_the_last_good_checkpoint(cli, commands, tmp_path, monkeypatch):
    out = tmp_path / "run"
    at_call(monkeypatch, TorchPolicy, "forward_backward", 5, lambda: {"loss": float("nan")})
    result = cli(*commands["sft"], "--out", out, "-o", "train.safeguard=false")
    assert result.code == 1 and "loss became nan at step 5" in result.err
    assert [path.name for path in (out / "checkpoints").iterdir()] == ["sft-step-000003"]
    assert len(lines(out / "metrics.jsonl")) == 4 and not (out / "adapter").exists()
    assert cli("eval", "--adapter", out / "checkpoints/sft-step-000003", "--limit", "2").code == 0


def test_a_non_finite_loss_is_tried_again_at_lower_rates(cli, commands, tmp_path, monkeypatch):
    monkeypatch.setattr(TorchPolicy, "forward_backward", lambda *_: {"loss": float("nan")})
    result = cli(*commands["sft"], "--lr", 1, "--out", tmp_path)
    assert result.code == 1 and "Train again with a lower --lr" in result.err
    assert result.err.count("Going back to step 0") == 4 and "with lr 0.0016" in result.err


def test_eval_plays_only_what_is_missing(cli, unbroken, tmp_path, monkeypatch):
    command = ["eval", "--adapter", unbroken / "sft", "--limit", "12", "--rival", "none", "--json", "--out"]
    whole = cli(*command, tmp_path / "whole").json
    rewards = EchoTask().rewards()
    monkeypatch.setattr(EchoTask, "rewards", lambda self: rewards)
    graded = at_call(monkeypatch, EchoTask().rewards()[0], "function", 17, send(signal.SIGTERM))
    assert cli(*command, tmp_path / "run").code == 130
    saved = len(lines(tmp_path / "run/stages/eval/unfinished.jsonl"))
    graded += [None] * 100
    before = len(graded)

    assert cli(*command, tmp_path / "run", "--resume").json == whole
    assert saved >= 12 and len(graded) - before == 24 - saved
    assert lines(tmp_path / "run/episodes.jsonl") == lines(tmp_path / "whole/episodes.jsonl")
    assert "needs the --out" in cli(*command[:-1], "--resume").err


def test_a_recipe_goes_on_at_its_unfinished_stage(cli, registry, tiny_model, tmp_path, monkeypatch):
    outage = [True]

    def flaky(episode):
        if outage and episode.example.id.endswith(("0", "1")):
            raise Ungraded("the grader is down")
        return 1.0

    registry.add("reward", Plugin("flaky", lambda options, context: per_episode(flaky)))
    monkeypatch.chdir(tmp_path)
    stages = 'stages = [{kind = "sft", steps = 2}, {kind = "eval", rivals = ["none"]}]'
    Path("my.toml").write_text(f"task = 'echo'\nmodel = '{tiny_model}'\nrewards = ['flaky']\n{stages}")
    assert cli("run", "my.toml").code == 1
    outage.clear()
    trained = at_call(monkeypatch, TorchPolicy, "forward_backward", 0, None)
    asked = at_call(monkeypatch, TorchPolicy, "submit", 0, None)

    result = cli("run", "my.toml", "--resume", "--json").json

    # Only the adapter is asked again, since the base model's replies are cached.
    assert (result["folder"], len(trained), len(asked)) == ("runs/my", 0, 8)
    assert [model["graded"] for model in result["models"]] == [40, 40]
    assert [stage["status"] for stage in result["run"]["stages"]] == ["done", "done"]
