"""Two processes on loopback must do what one does."""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests.backends.runs import (
    METHODS,
    assert_same_training,
    column,
    stop_after_one_step,
    talk_registry,
    train,
)
from tunewright import evaluate_models
from tunewright.cli import invoke
from tunewright.compute.world import World

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "CUDA_VISIBLE_DEVICES": ""}


@pytest.fixture(scope="module")
def shared(tiny_model, tmp_path_factory):
    """The folder of the runs that two processes made together."""
    out = tmp_path_factory.mktemp("torchrun")
    stop_after_one_step(out / "stopped", tiny_model, "torch")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        place = ["--master-addr", "127.0.0.1", "--master-port", str(probe.getsockname()[1])]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", *place]
    command = [*torchrun, "-m", "tests.backends.worker", tiny_model, out]
    subprocess.run(command, check=True, timeout=600, cwd=Path(__file__).parents[2], env=os.environ | LOOPBACK)
    return out


@pytest.mark.parametrize("backend", ["torch", "trl"])
@pytest.mark.parametrize("method", METHODS)
def test_two_processes_train_the_weights_of_one(method, backend, shared, torch_run):
    if backend == "trl":
        pytest.importorskip("trl")
    run = shared / (method if backend == "torch" else f"trl-{method}")
    assert json.loads((run / "run.json").read_text())["processes"] == 2
    assert column(run, "step") == [1, 2, 3]
    assert_same_training(run, torch_run(method))


def test_two_processes_finish_what_one_began(shared, torch_run):
    assert_same_training(shared / "stopped", torch_run("sft"))


def test_validation_is_of_all_rows(shared, tiny_model, tmp_path):
    alone = train(tmp_path, tiny_model, "sft", steps=1, validate_every=1)
    two, one = (
        json.loads((run / "validation.jsonl").read_text().splitlines()[-1])
        for run in (shared / "validated", alone)
    )
    assert two["loss"] == pytest.approx(one["loss"], abs=1e-3)
    for name, values in one["rows"].items():
        assert two["rows"][name] == pytest.approx(values, abs=1e-3)


def test_a_shared_evaluation_has_the_same_episodes(shared, tmp_path):
    evaluate_models([shared / "sft"], limit=5, samples=2, out=tmp_path, registry=talk_registry())
    two, one = ((run / "episodes.jsonl").read_text().splitlines() for run in (shared / "eval", tmp_path))
    assert len(one) == 2 * 5 * 2 and two == one


def test_other_stages_run_once_and_all_processes_learn_the_result(shared):
    assert [path.name for path in shared.glob("announced-*")] == ["announced-by-0"]
    episodes = [json.loads(line) for line in (shared / "once" / "episodes.jsonl").open()]
    assert [e["messages"][0]["content"] for e in episodes if e["model"] == "announce"] == ["Be brief."] * 2


def test_processes_with_unequal_inputs_are_refused(shared):
    assert "differ in their seed" in (shared / "unequal.txt").read_text()
    assert not (shared / "unequal").exists()


def test_sharding_that_would_not_happen_is_refused(shared):
    pytest.importorskip("trl")
    assert "only over several GPUs" in (shared / "unsharded.txt").read_text()


def test_a_dead_worker_ends_the_run_and_resume_goes_on(tiny_model, tmp_path, cli):
    data, out = tmp_path / "rows.jsonl", tmp_path / "run"
    data.write_text(
        "".join(json.dumps({"prompt": f"{n}", "completion": f"{n % 3}"}) + "\n" for n in range(40))
    )
    flags = "--backend torch --steps 30 --batch-size 2 --rank 2"
    arguments = ["train", "--data", data, "--model", tiny_model, *flags.split()]
    command = [sys.executable, "-m", "tunewright", *arguments, "--out", out, "--processes", "2"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=os.environ | LOOPBACK) as launcher:
        metrics = out / "metrics.jsonl"
        while launcher.poll() is None and not (metrics.exists() and metrics.read_text().count("\n") > 1):
            time.sleep(0.005)
        workers = {w.environ()["RANK"]: w for w in psutil.Process(launcher.pid).children()}
        workers["1"].kill()
        said = launcher.communicate(timeout=100)[1]
    assert launcher.returncode == 1 and not any(worker.is_running() for worker in workers.values())
    assert "Process 2 of 2 was ended by SIGKILL" in said and "--resume" in said and "Traceback" not in said
    assert json.loads((out / "run.json").read_text())["status"] == "failed"
    assert cli(*arguments, "--out", out, "--resume").code == 0
    assert cli(*arguments, "--out", tmp_path / "unbroken").code == 0
    assert_same_training(out, tmp_path / "unbroken")


def test_bad_input_is_reported_once(tmp_path, capfd):
    assert invoke(["run", str(tmp_path / "absent.toml"), "--processes", "2"]) == 2
    assert capfd.readouterr().err.count("Error:") == 1


def test_a_backend_of_one_process_refuses_several(tiny_model, tmp_path, cli, monkeypatch):
    pytest.importorskip("mlx_lm")
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    outcome = cli("train", "--task", "echo", "--model", tiny_model, "--backend", "mlx", "--out", tmp_path)
    assert outcome.code == 2 and "runs in one process" in outcome.err


@pytest.mark.parametrize("count", range(8))
def test_shares_are_even_and_in_order(count):
    worlds = [World() for _ in range(3)]
    for rank, world in enumerate(worlds):
        world.rank, world.size = rank, 3
    shares = [world.share(range(count)) for world in worlds]
    assert [item for share in shares for item in share] == list(range(count))
    assert max(map(len, shares)) - min(map(len, shares)) <= 1
