import json
import os
import subprocess
import sys
from types import SimpleNamespace

import httpx2
import pytest
from huggingface_hub import hf_api

from tunewright import Context, InputError, Plugin
from tunewright.host.tracker import TrackedRun

# In a process of its own, as both libraries read their settings on import and start threads.
LIBRARIES = """
import json, sys
from pathlib import Path
from tunewright import Context
from tunewright.host.tracker import TrackedRun

with Context() as context:
    for name, options in (("trackio", {}), ("wandb", {"mode": "offline"})):
        tracker = context.build("tracker", name, options)
        tracker.start(TrackedRun("abc", Path.cwd(), {"seed": 0}))
        tracker.log("sft", 1, {"loss": 2.5})
        tracker.log("grpo", 1, {"reward": 0.5})
from trackio.sqlite_storage import SQLiteStorage
print(json.dumps(SQLiteStorage.get_logs("tunewright", Path.cwd().name + "-abc")))
"""


@pytest.fixture
def train(cli, tiny_model, tmp_path):
    command = ["train", "--task", "echo", "--model", tiny_model, "--steps", "3", "--out", tmp_path / "run"]
    return lambda *more: cli(*command, *more)


def test_tensorboard_gets_what_the_run_folder_has(train, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    assert train("--tracker", "tensorboard", "--validate-every", "2").code == 0
    events = EventAccumulator(str(tmp_path / "run/tensorboard")).Reload()
    losses = [json.loads(line)["loss"] for line in (tmp_path / "run/metrics.jsonl").open()]
    assert [event.value for event in events.Scalars("sft/loss")] == pytest.approx(losses)
    assert [event.step for event in events.Scalars("sft/validation_loss")] == [0, 2, 3]


def test_trackio_and_wandb_store_the_metrics(tmp_path):
    homes = ("TRACKIO_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR")
    environment = os.environ | dict.fromkeys(homes, str(tmp_path / "home")) | {"HF_HUB_OFFLINE": "1"}
    done = subprocess.run(
        [sys.executable, "-c", LIBRARIES], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    logged = {key: value for line in json.loads(done.stdout) for key, value in line.items()}
    assert (logged["sft/loss"], logged["grpo/reward"]) == (2.5, 0.5)
    [record] = tmp_path.glob("wandb/offline-run-*/run-abc.wandb")
    assert b"sft/loss" in record.read_bytes() and b"grpo/reward" in record.read_bytes()


def test_a_trackio_space_is_private_unless_the_user_opens_it(monkeypatch, tmp_path):
    trackio, created = pytest.importorskip("trackio"), []

    def hub(request):
        name = request.url.path.removeprefix("/api/spaces/")
        if name in ("ann/open", "ann/closed"):
            return httpx2.Response(200, json={"id": name, "private": name == "ann/closed"})
        return httpx2.Response(404, headers={"X-Error-Code": "RepoNotFound"})

    def init(project, private=None, **_):
        created.append(private)
        return SimpleNamespace()

    def start(**options):
        with Context() as context:
            context.build("tracker", "trackio", options).start(TrackedRun("abc", tmp_path, {}))

    monkeypatch.setattr(hf_api, "get_session", lambda: httpx2.Client(transport=httpx2.MockTransport(hub)))
    monkeypatch.setattr(trackio, "init", init)
    monkeypatch.setattr(trackio, "finish", lambda: None)
    start(space_id="ann/new")
    start(space_id="ann/closed")
    assert created == [True, True]
    pytest.raises(InputError, start, space_id="ann/open").match("tracker.trackio.public=true")
    monkeypatch.setenv("TRACKIO_SPACE_ID", "ann/open")
    pytest.raises(InputError, start).match("is public")
    start(public=True)
    assert created == [True, True, False]


def test_a_tracker_is_used_only_when_asked_and_its_failure_costs_no_run(train, registry, tmp_path):
    steps = []

    class Flaky:
        def start(self, run):
            steps.append(run.config["task"])

        def log(self, stage, step, metrics):
            steps.append(step)
            if step == 2:
                raise ConnectionError("no route")

    registry.add("tracker", Plugin("flaky", lambda options, context: Flaky()))
    assert "names no tracker in use" in train("-o", "tracker.flaky.x=1").err
    assert (train("--out", tmp_path / "untracked").code, steps) == (0, [])
    result = train("--tracker", "flaky")
    assert (result.code, steps) == (0, ["echo", 0, 1, 2]) and "'flaky' failed (no route)" in result.err
