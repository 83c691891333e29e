"""Write the newest release's folder. Only that release may do so, or the files would prove nothing.

From the repository's root, with the Python of an environment in which the release is installed:

    python -m tests.release.make_fixtures
"""

import json
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import httpx2

import tunewright
from tests.release import stored
from tests.release.stored import MODEL, ON_CPU, Workspace
from tunewright.base.journal import Journal
from tunewright.testing import make_tiny_model
from tunewright_publish import serve_adapters

SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "tie_word_embeddings": True}
RECIPE = """\
task = "should-respond"
model = "model"
backend = "torch"
rewards = ["rewards.py:letters"]

[options]
train_rows = 48
validation_rows = 4
test_rows = 4
backend.device = "cpu"
backend.dtype = "float32"

[[stages]]
kind = "sft"
rank = 2

[[stages]]
kind = "grpo"
steps = 4
batch_size = 2
group_size = 4
lr = 0.001
max_tokens = 48
checkpoint_every = 2

[[stages]]
kind = "eval"
max_tokens = 48
"""
# The task's own reward gives all of a tiny model's replies the same score, from which GRPO learns nothing.
REWARD = """\
from tunewright import Score
from tunewright_tasks.should_respond import read_action


def letters(completion, target):
    share = sum("a" <= character <= "z" for character in completion) / max(len(completion), 1)
    return Score(share, {"accuracy": read_action(completion) == target})
"""


def write_inputs(folder):
    make_tiny_model(folder / "model", **SIZES)
    (folder / "recipe.toml").write_text(RECIPE)
    (folder / "rewards.py").write_text(REWARD)
    endings = {"bug": ["crashes", "freezes", "hangs"], "bill": ["cost $40", "cost $15", "cost $99"]}
    things = ["app", "export", "search", "upload", "login", "café page", "editor", "sync", "report", "map"]
    rows = [(f"The {t} {end}", label) for t in things for label in endings for end in endings[label]]
    others = ["feed", "inbox", "chart", "filter", "backup", "player", "widget", "form"]
    new = [(f"The {t} {end}", label) for t in others for label in endings for end in endings[label]]
    related = [(text + ending, label) for text, label in rows[::3] for ending in ("", ".", "!")]
    tables = {"tickets": rows, "calibration": new, "new-tickets": new[::4], "related": related}
    for name, part in tables.items():
        table = "text,label\n" + "".join(f"{text},{label}\n" for text, label in part)
        (folder / f"{name}.csv").write_text(table, encoding="utf-8")
    pairs = [{"prompt": text, "chosen": label, "rejected": "no"} for text, label in rows[:30]]
    for name, lines in {"pairs": pairs, "unlabelled": [{"text": text} for text, _ in rows[:2]]}.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


def run_until_killed(workspace, line, is_last):
    """SIGKILL a child process once it has appended to a journal the line for which `is_last` holds."""
    if (child := os.fork()) == 0:
        append = Journal.append

        def append_and_die(journal, *lines):
            append(journal, *lines)
            if any(map(is_last, lines)):
                os.kill(os.getpid(), signal.SIGKILL)

        Journal.append = append_and_die
        try:
            workspace.run(line)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL


def keep_weights(workspace, line, name):
    """Run to the end, and keep the adapter's weights alone."""
    workspace.run(f"{line} --out scratch")
    folder = workspace.folder
    (folder / "weights").mkdir(exist_ok=True)
    shutil.copy(folder / "scratch/adapter/adapter_model.safetensors", folder / f"weights/{name}.safetensors")
    shutil.rmtree(folder / "scratch")


def at_step(stage, step):
    return lambda line: (line["stage"], line["step"]) == (stage, step) and "loss" in line


def record_a_cascade(workspace):
    folder = workspace.folder
    cascade = {"fallback": "scripted:large", "record": folder / "record.jsonl", "audit": 1}
    workspace.judge.answer = "bug"
    with serve_adapters(
        [folder / "finished"], port=0, backend="torch", registry=workspace.registry, **cascade
    ) as server:
        for text in ("The feed crashes", "The inbox hangs", "Nothing works", "It is broken"):
            request = {"model": "finished", "messages": [{"role": "user", "content": text}]}
            url = f"{server.url}/chat/completions"
            httpx2.post(url, json=request, trust_env=False, timeout=120).raise_for_status()


def write_files(workspace):
    write_inputs(workspace.folder)
    settings = "--steps 150 --lr 0.02 --rank 2 -o train.keep_checkpoints=1"
    workspace.run(f"train --data tickets.csv {MODEL} {settings} --out finished")
    workspace.run(f"calibrate finished --data calibration.csv --max-error 0.2 --max-tokens 6 {ON_CPU}")
    outputs = {
        "evaluation": stored.EVALUATE,
        "episodes.jsonl": stored.ROLL_OUT,
        "predictions.jsonl": stored.PREDICT,
        "labelled.jsonl": stored.LABEL,
    }
    for out, line in outputs.items():
        workspace.run(f"{line} --out {out}")
        run_until_killed(workspace, f"{line} --out killed-{out}", lambda line: True)
    workspace.run(f"{stored.RANK} --out ranked.jsonl")
    workspace.run("new-plugin sums --out plugin")
    record_a_cascade(workspace)
    for name, line in stored.SEEDED.items():
        keep_weights(workspace, line, name)
    for name, line, stage in [
        ("sft", stored.TRAIN_WITH_DEFAULTS, "sft"),
        ("grpo", "run recipe.toml", "grpo"),
        ("related", stored.TRAIN_ON_RELATED_ROWS, "sft"),
        ("grpo-from-base", stored.GRPO_WITH_DEFAULTS, "grpo"),
    ]:
        keep_weights(workspace, line, f"unbroken-{name}")
        run_until_killed(workspace, f"{line} --out killed-{name}", at_step(stage, 3))


def main():
    source, files = Path(tunewright.__file__).parent, Path(__file__).parent / stored.RELEASES[-1]
    commit = subprocess.check_output(["git", "-C", source, "rev-parse", "HEAD"], text=True)
    if not commit.startswith(files.name):
        raise SystemExit(f"{source} is not the release. Use an environment that has {files.name}.")
    with tempfile.TemporaryDirectory() as first:
        write_files(workspace := Workspace(Path(first)))
        shutil.rmtree(files, ignore_errors=True)
        stored.copy_replacing(workspace.folder, files, str(workspace.folder), stored.PLACEHOLDER)


if __name__ == "__main__":
    main()
