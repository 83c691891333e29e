"""What each process does under torchrun. One launch serves many tests, as starting takes seconds."""

import importlib.util
import os
import sys
from pathlib import Path

from tests.backends.runs import METHODS, talk_registry, train
from tunewright import InputError, Plugin, StageResult, evaluate_models, run_recipe
from tunewright.records.run import Recipe


class Announce:
    """A stage that knows nothing of processes."""

    def check(self, run, name):
        return

    def run(self, run, name):
        Path(sys.argv[2], f"announced-by-{os.environ['RANK']}").touch()
        return StageResult(system_prompt="Be brief.")


def main(model, out):
    for method in METHODS:
        train(out / method, model, method)
    train(out / "validated", model, "sft", steps=1, validate_every=1)
    train(out / "stopped", model, "sft", checkpoint_every=1, resume=True)
    registry = talk_registry()
    evaluate_models([out / "sft"], limit=5, samples=2, out=out / "eval", registry=registry)
    registry.add("stage", Plugin("announce", lambda options, context: Announce()))
    stages = [{"kind": "announce"}, {"kind": "eval", "limit": 2}]
    run_recipe(
        Recipe(task="talk", model=model, backend="torch", stages=stages), out / "once", registry=registry
    )
    try:
        train(out / "unequal", model, "sft", seed=int(os.environ["RANK"]))
    except InputError as error:
        (out / "unequal.txt").write_text(str(error))
    if importlib.util.find_spec("trl"):
        for method in METHODS:
            train(out / f"trl-{method}", model, method, "trl")
        try:
            train(out / "unsharded", model, "sft", "trl", options={"backend.config": {"fsdp": True}})
        except InputError as error:
            (out / "unsharded.txt").write_text(str(error))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
