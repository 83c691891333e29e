"""The files that the releases wrote, and the command lines that wrote them."""

import hashlib
import io
import json
import shlex
import shutil
from contextlib import chdir, redirect_stderr, redirect_stdout
from pathlib import Path

from tunewright import JudgeOptions, Plugin, Reply
from tunewright.cli import invoke
from tunewright.testing import echo_registry

RELEASES = ("c8bfd70", "bfa7fd9")  # each has a folder here, the oldest first
PLACEHOLDER = "@FOLDER@"  # stands for the absolute path of the folder that holds the files

ON_CPU = "--backend torch -o backend.device=cpu -o backend.dtype=float32"
MODEL = f"--model model {ON_CPU}"
TRAIN_WITH_DEFAULTS = f"train --data tickets.csv {MODEL} --checkpoint-every 2"
TRAIN_ON_RELATED_ROWS = f"train --data related.csv {MODEL} --steps 4 --rank 2 --checkpoint-every 2"
RANK = "rank episodes.jsonl --judge scripted:judge -o judge.cache_dir=judge-cache"
GRPO_WITH_DEFAULTS = f"train --method grpo --task echo {MODEL} --steps 4 --checkpoint-every 2"
EVALUATE = f"eval --adapter finished {ON_CPU} --max-tokens 6"
ROLL_OUT = f"rollout --data tickets.csv --adapter finished {ON_CPU} --limit 4"
PREDICT = f"predict finished new-tickets.csv {ON_CPU}"
LABEL = "data label unlabelled.jsonl --labels bug,bill --judge scripted:judge -o judge.cache=false"
EVERY_SETTING = (
    f"{MODEL} --seed 3 --steps 4 --batch-size 4 --lr 0.003 --rank 2 -o train.alpha=4 -o train.warmup=0.25 "
    "-o train.weight_decay=0.01 -o train.max_grad_norm=1"
)
SEEDED = {
    "sft": f"train --method sft --task echo {EVERY_SETTING}",
    "dpo": f"train --method dpo --data pairs.jsonl {EVERY_SETTING} -o train.beta=0.1 "
    "-o test_share=0 -o validation_share=0",
    "grpo": f"train --method grpo --task echo {EVERY_SETTING} --group-size 4 --temperature 1 --max-tokens 4 "
    "-o train.loss=dapo -o train.beta=0.05 -o train.epsilon=0.2 -o train.iterations=2 "
    "-o train.scale_rewards=true",
}


class ScriptedJudge:
    """Gives `answer`, or else one reply that serves as a score, a label and a rewritten prompt."""

    answer = None

    def __init__(self):
        self.calls = 0

    async def complete(self, messages):
        self.calls += 1
        score = 0.8 + len(messages[-1]["content"]) % 3 / 10
        answer = json.dumps({"reasoning": "It fits.", "score": round(score, 1), "label": "bug"})
        return Reply(self.answer or f"{answer}\n<prompt>Repeat the last letter.</prompt>")


class Workspace:
    """A folder in which command lines run, with the task `echo` and the judge `scripted`."""

    def __init__(self, folder):
        self.folder = folder.resolve()
        self.judge = ScriptedJudge()
        self.registry = echo_registry()
        self.registry.add("judge", Plugin("scripted", lambda options, context: self.judge, JudgeOptions))

    def with_stored_files(self, release):
        self.stored = Path(__file__).parent / release
        copy_replacing(self.stored, self.folder, PLACEHOLDER, str(self.folder))
        for progress in self.folder.glob("*/checkpoints/*/progress.json"):
            renew_checksums(progress)
        return self

    def run(self, line):
        """What the command prints. It must succeed."""
        with chdir(self.folder), redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
            code = invoke([*shlex.split(line), "--debug"], self.registry)
        assert code == 0, f"{line}\n{err.getvalue()}"
        return out.getvalue()

    def json(self, line):
        return json.loads(self.run(f"{line} --json"))

    def read(self, name):
        """A JSON file's value, or the list of a JSONL file's lines."""
        path = self.folder / name
        if path.suffix == ".jsonl":
            return [json.loads(line) for line in path.read_bytes().splitlines()]
        return json.loads(path.read_bytes())


def copy_replacing(source, target, old, new):
    def copy(file, to):
        content = Path(file).read_bytes()
        is_binary = file.endswith(".safetensors")
        Path(to).write_bytes(content if is_binary else content.replace(old.encode(), new.encode()))

    ignored = shutil.ignore_patterns("__pycache__", ".lock", "*.lock")
    shutil.copytree(source, target, copy_function=copy, ignore=ignored, dirs_exist_ok=True)


def renew_checksums(path):
    """A checkpoint's checksums cover the paths in its files, so they are computed again as bfa7fd9 did."""
    progress = json.loads(path.read_bytes())
    if progress.pop("checksum", None):
        files = {name: (path.parent / name).read_bytes() for name in progress["files"]}
        progress["files"] = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
        checksum = hashlib.sha256(json.dumps(progress).encode()).hexdigest()[:16]
        path.write_text(json.dumps(progress | {"checksum": checksum}))
