"""Write the folder c8bfd70. Only the release may do so, or they would prove nothing.

From the repository's root, with the Python of an environment in which commit c8bfd70 is installed:

    python -m tests.release.make_fixtures
"""

import json
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import tunewright
from tests.release import stored
from tests.release.stored import MODEL, ON_CPU, Workspace
from tunewright.testing import make_tiny_model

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
max_tokens = 8
checkpoint_every = 2

[[stages]]
kind = "eval"
max_tokens = 8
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
    table = "text,label\n" + "".join(f"{text},{label}\n" for text, label in rows)
    (folder / "tickets.csv").write_text(table, encoding="utf-8")
    pairs = [{"prompt": text, "chosen": label, "rejected": "no"} for text, label in rows[:30]]
    for name, lines in {"pairs": pairs, "unlabelled": [{"text": text} for text, _ in rows[:2]]}.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


def run_until_killed(workspace, line, method, step):
    """SIGKILL a child process once it has logged that step."""
    if (child := os.fork()) == 0:
        log = tunewright.Training.log

        def log_and_die(training, metrics):
            log(training, metrics)
            if (training.method, len(training.history)) == (method, step):
                os.kill(os.getpid(), signal.SIGKILL)

        tunewright.Training.log = log_and_die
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


def write_files(workspace):
    write_inputs(workspace.folder)
    settings = "--steps 150 --lr 0.02 --rank 2 -o train.keep_checkpoints=1"
    workspace.run(f"train --data tickets.csv {MODEL} {settings} --out finished")
    workspace.run(f"eval --adapter finished {ON_CPU} --max-tokens 6 --out evaluation")
    workspace.run(f"rollout --data tickets.csv --adapter finished {ON_CPU} --limit 4 --out episodes.jsonl")
    workspace.run(f"{stored.RANK} --out ranked.jsonl")
    workspace.run("new-plugin sums --out plugin")
    for name, line in stored.SEEDED.items():
        keep_weights(workspace, line, name)
    for method, line in {"sft": stored.TRAIN_WITH_DEFAULTS, "grpo": "run recipe.toml"}.items():
        keep_weights(workspace, line, f"unbroken-{method}")
        run_until_killed(workspace, f"{line} --out killed-{method}", method, step=3)


def main():
    source = Path(tunewright.__file__).parent
    commit = subprocess.check_output(["git", "-C", source, "rev-parse", "HEAD"], text=True)
    if not commit.startswith(stored.FILES.name):
        raise SystemExit(f"{source} is not the release. Use an environment that has {stored.FILES.name}.")
    with tempfile.TemporaryDirectory() as first:
        write_files(workspace := Workspace(Path(first)))
        shutil.rmtree(stored.FILES, ignore_errors=True)
        stored.copy_replacing(workspace.folder, stored.FILES, str(workspace.folder), stored.PLACEHOLDER)


if __name__ == "__main__":
    main()
