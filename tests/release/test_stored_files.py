"""What users stored with a release still opens, and means what it meant. The fixtures are never edited."""

import subprocess
import sys

import httpx2
import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.release import stored
from tests.release.stored import MODEL, ON_CPU, RANK, SEEDED, TRAIN_WITH_DEFAULTS
from tunewright import load_adapter
from tunewright_publish import serve_adapters

# Processors round differently. This is the share of what training changed that may be put down to that.
TOLERANCE = 0.005


def assert_released_weights(workspace, run, name, start=None):
    """Without a `start` checkpoint, training began with B matrices of zeros."""
    expected = load_file(workspace.stored / f"weights/{name}.safetensors")
    weights = load_adapter(workspace.folder / run).weights
    before = load_adapter(start).weights if start else {k: w * ("lora_A" in k) for k, w in expected.items()}
    assert weights.keys() == expected.keys()
    error, change = (
        np.linalg.norm(np.concatenate([(other[key] - expected[key]).ravel() for key in expected]))
        for other in (weights, before)
    )
    assert error < TOLERANCE * change


@pytest.mark.parametrize("method", SEEDED)
def test_the_same_seed_and_settings_give_the_same_weights(workspace, method):
    workspace.run(f"{SEEDED[method]} --out new")
    assert_released_weights(workspace, "new", method)


@pytest.mark.parametrize(
    ("method", "line"),
    [
        ("sft", f"{TRAIN_WITH_DEFAULTS} --out killed-sft --resume"),
        ("sft", "train --out killed-sft --resume"),
        ("sft", "run killed-sft --resume"),
        ("grpo", "run recipe.toml --out killed-grpo --resume"),
        ("grpo", "run killed-grpo --resume"),
    ],
)
def test_a_killed_run_resumes_with_the_defaults_that_it_began_with(workspace, method, line):
    run = f"killed-{method}"
    checkpointed = workspace.read(f"{run}/metrics.jsonl")[:-1]
    workspace.run(line)
    start = workspace.stored / run / f"checkpoints/{method}-step-000002"
    assert_released_weights(workspace, run, f"unbroken-{method}", start)
    assert {stage["status"] for stage in workspace.read(f"{run}/run.json")["stages"]} == {"done"}
    # Their times show that the steps before the checkpoint were kept, and not trained again.
    assert workspace.read(f"{run}/metrics.jsonl")[: len(checkpointed)] == checkpointed


@pytest.mark.parametrize(
    ("name", "method", "line"),
    [("related", "sft", stored.TRAIN_ON_RELATED_ROWS), ("grpo-from-base", "grpo", stored.GRPO_WITH_DEFAULTS)],
)
@pytest.mark.parametrize("repeats_the_command", [True, False])
def test_a_killed_run_keeps_its_split_and_its_fitted_rate(newest, name, method, line, repeats_the_command):
    run = f"killed-{name}"
    newest.run(f"{line} --out {run} --resume" if repeats_the_command else f"run {run} --resume")
    start = newest.stored / run / f"checkpoints/{method}-step-000002"
    assert_released_weights(newest, run, f"unbroken-{name}", start)


@pytest.mark.parametrize(
    ("line", "out"),
    [
        (f"{stored.ROLL_OUT} --resume", "episodes.jsonl"),
        (stored.PREDICT, "predictions.jsonl"),
        (stored.LABEL, "labelled.jsonl"),
    ],
)
def test_a_file_that_a_killed_command_began_is_finished(newest, line, out):
    def answers(name):
        keys = ("messages", "text", "label", "prediction", "accepted")
        return [[row.get(key) for key in keys] for row in newest.read(name)]

    newest.run(f"{line} --out killed-{out}")
    assert answers(f"killed-{out}") == answers(out)
    assert [path.name for path in newest.folder.glob(f"killed-{out}*")] == [f"killed-{out}"]


def test_a_killed_evaluation_is_finished(newest):
    result = newest.json(f"{stored.EVALUATE} --out killed-evaluation --resume")
    assert tuned(result)["metrics"]["accuracy"] == 1
    assert tuned(result)["n"] == tuned(newest.read("evaluation/eval.json"))["n"]


def test_a_calibrated_adapter_keeps_its_threshold(newest):
    newest.run(f"{stored.PREDICT} --out new.jsonl")
    now, before = newest.read("new.jsonl"), newest.read("predictions.jsonl")
    assert [row["accepted"] for row in now] == [row["accepted"] for row in before]
    assert [row["confidence"] for row in now] == pytest.approx(
        [row["confidence"] for row in before], abs=1e-3
    )
    assert any(row["accepted"] for row in now)


def test_the_record_of_a_cascade_is_read_with_its_audit(newest):
    result = newest.json(f"eval --adapter finished --data record.jsonl {ON_CPU} --rival none --out judged")
    assert tuned(result)["n"] == 4
    newest.run(f"train --data tickets.csv --data record.jsonl {MODEL} --steps 1 --out new")
    assert len(load_adapter(newest.folder / "new").trained_rows) == 51  # all four rows are the audit's


def test_resuming_a_finished_run_or_evaluation_changes_nothing(workspace):
    files = [path for name in ("finished", "evaluation") for path in (workspace.folder / name).rglob("*.*")]
    before = [path.read_bytes() for path in files]
    workspace.run("run finished --resume")
    assert (
        workspace.json("run evaluation --resume")["models"]
        == workspace.read("evaluation/eval.json")["models"]
    )
    assert [path.read_bytes() for path in files] == before


def tuned(evaluation):
    return next(model for model in evaluation["models"] if model["name"] == "finished")


def test_a_finished_run_is_evaluated_on_the_rows_that_it_held_out(workspace):
    now = tuned(workspace.json(f"eval --adapter finished {ON_CPU} --max-tokens 6 --out new"))
    before = tuned(workspace.read("evaluation/eval.json"))
    assert (now["adapter_hash"], now["trained_on"]) == (before["adapter_hash"], 0)
    assert now["metrics"]["accuracy"] == before["metrics"]["accuracy"] == 1
    texts = [
        {line["example"]["row"]["text"] for line in workspace.read(f"{folder}/episodes.jsonl")}
        for folder in ("new", "evaluation")
    ]
    assert texts[0] == texts[1]


def test_a_finished_run_keeps_its_test_rows_when_rows_are_appended(workspace):
    with (workspace.folder / "tickets.csv").open("a") as file:
        file.writelines(f"A new ticket {n},bug\n" for n in range(7))
    workspace.run(f"eval --adapter finished {ON_CPU} --max-tokens 1 --rival none --out new")
    now, before = (
        {line["example"]["row"]["text"] for line in workspace.read(f"{folder}/episodes.jsonl")}
        for folder in ("new", "evaluation")
    )
    assert now == before


def test_the_rows_that_an_adapter_trained_on_are_still_recognised(workspace):
    result = workspace.json(f"eval --adapter finished --data tickets.csv {ON_CPU} --max-tokens 1")
    trained = load_adapter(workspace.stored / "finished").trained_rows
    assert result["left_out"]["trained_on"] == len(trained) == 51


def test_a_finished_run_is_published_with_its_stored_evaluation(workspace):
    result = workspace.json(
        "publish finished new --publisher folder --evidence evaluation --base-model a/tiny"
    )
    assert result["evidence"] == "unclear"
    assert (
        load_adapter(workspace.folder / "new").digest()
        == load_adapter(workspace.stored / "finished").digest()
    )


def test_a_finished_run_is_served_with_the_replies_that_it_gave(workspace):
    episodes = workspace.read("episodes.jsonl")
    with serve_adapters([workspace.folder / "finished"], port=0, backend="torch") as server:
        for *prompt, reply in (episode["messages"] for episode in episodes):
            request = {"model": "finished", "messages": prompt, "temperature": 0, "max_tokens": 6}
            response = httpx2.post(
                f"{server.url}/chat/completions", json=request, trust_env=False, timeout=120
            )
            assert response.json()["choices"][0]["message"]["content"] == reply["content"]
    assert len(episodes) == 4


def test_a_recipe_starts_a_new_run(workspace):
    # A byte is a token here, so 8 would not get past the opening that the task's constraint forces.
    workspace.run("run recipe.toml --set sft.steps=1 --set grpo.max_tokens=48 --out new")
    stages = workspace.read("new/run.json")["stages"]
    assert [(stage["name"], stage["status"]) for stage in stages] == [
        (name, "done") for name in ("sft", "grpo", "eval")
    ]


@pytest.mark.parametrize("file", ["episodes.jsonl", "ranked.jsonl"])
def test_episodes_are_trained_on(workspace, file):
    workspace.run(f"train --data {file} {MODEL} --steps 1 -o test_share=0 -o validation_share=0 --out new")
    assert len(load_adapter(workspace.folder / "new").trained_rows) == 4


def test_the_judge_is_not_asked_what_its_cache_holds(workspace):
    summary = workspace.json(f"{RANK} --out new.jsonl")
    assert (workspace.judge.calls, summary["scored"]) == (0, 4)


def test_the_judge_is_not_asked_about_rows_that_it_has_ranked(workspace):
    before = workspace.read("ranked.jsonl")
    workspace.run(f"{RANK} -o judge.cache=false --out ranked.jsonl")
    assert (workspace.judge.calls, workspace.read("ranked.jsonl")) == (0, before)


def test_the_plugin_that_new_plugin_wrote_passes_its_own_tests(workspace):
    command = [sys.executable, "-m", "pytest", "-q", "--disable-plugin-autoload"]
    done = subprocess.run(command, cwd=workspace.folder / "plugin", capture_output=True, text=True)
    assert done.returncode == 0 and "3 passed" in done.stdout, done.stdout


def test_an_evaluation_leaves_out_the_relatives_of_a_stored_adapters_rows(newest):
    header, *rows = (newest.folder / "tickets.csv").read_text().splitlines()
    (newest.folder / "endings.csv").write_text(
        "\n".join([header, *(row.replace(",", "?!,") for row in rows)])
    )
    newest.run("eval --adapter finished --data endings.csv --rival none --limit 2 --out again")
    assert newest.read("again/eval.json")["left_out"]["trained_on"] >= len(
        load_adapter(newest.folder / "finished").trained_rows
    )
