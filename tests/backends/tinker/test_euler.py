"""The euler recipe on Tinker: SFT, multi-turn GRPO in the sandbox, and evaluation."""

import json
import subprocess
import sys

import numpy as np
import pytest

from tests.backends.runs import column
from tests.backends.tinker.test_weights import stock_and_server_logprobs
from tests.programs import SANDBOX
from tunewright import load_adapter

SMALL = [
    *("options.families=multiples", "options.held_out=[]", "options.train_tasks=2", "options.test_tasks=2"),
    *("options.turn_tokens=8", "sft.steps=6", "sft.batch_size=1", "sft.checkpoint_every=2"),
    *("grpo.steps=1", "grpo.batch_size=1", "grpo.group_size=2"),
]


@pytest.mark.manual
@pytest.mark.needs(SANDBOX)
def test_the_recipe_survives_a_kill(cli, server, tiny_model, tmp_path):
    command = ["run", "euler", "--backend", "tinker", "--model", tiny_model, *(f"--set={s}" for s in SMALL)]
    killed, whole = tmp_path / "killed", tmp_path / "whole"
    with subprocess.Popen([sys.executable, "-m", "tunewright", *command, "--out", killed]) as process:
        server.trouble = lambda route, count: process.kill() if (route, count) == ("optim_step", 4) else None
    assert process.returncode == -9
    for outcome in (cli("run", killed, "--resume"), cli(*command, "--out", whole)):
        assert outcome.code == 0, outcome.err
    assert column(killed, "loss") == column(whole, "loss")
    assert load_adapter(killed).digest() == load_adapter(whole).digest()
    models = json.loads((killed / "eval.json").read_text())["models"]
    assert {"base", "sft", "grpo"} <= {model["name"] for model in models}
    ours, theirs, base = stock_and_server_logprobs(killed, tiny_model, server)
    np.testing.assert_allclose(ours, theirs, atol=1e-5)
    assert abs(ours - base).max() > 0.01
