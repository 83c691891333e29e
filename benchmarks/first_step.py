"""What `train --steps 1` costs before its first step, on many short rows and on one huge row.

Run it with `python -m benchmarks.first_step [--model ID] [ROWS]...`. The CPU seconds include Python's start,
the imports and loading the model, which is a tiny random one unless another is named.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest.mock import patch

from benchmarks.data_check import write_file
from benchmarks.measure import Result, alone, run_folder
from tunewright import InputError, train_adapter
from tunewright.train.training import Training

SIZES = (10_000, 100_000)
HUGE_ROW = 14_000_000  # characters


def train(path: Path, model: str) -> Result:
    steps, take_batch = [], Training.batch

    def batch(*arguments: Any) -> Any:
        examples = take_batch(*arguments)
        steps.append(time.process_time())
        return examples

    with run_folder() as out, patch.object(Training, "batch", batch):
        try:
            train_adapter(data=path, model=model, steps=1, out=out)
        except InputError as error:
            return {"outcome": f"refused ({error})", "cpu_seconds": time.process_time()}
    return {"outcome": "first step", "cpu_seconds": steps[0], "whole_cpu_seconds": time.process_time()}


def make_model(folder: Path) -> Result:
    from tunewright.testing import make_tiny_model

    return {"model": str(make_tiny_model(folder))}


def main(sizes: Sequence[int] = SIZES, model: str | None = None) -> dict[str, Result]:
    results = {}
    with tempfile.TemporaryDirectory() as scratch:
        model = model or alone(make_model, Path(scratch) / "model")["model"]
        files = {}
        for name in ("chats.jsonl", "labels.csv"):
            for rows in sizes:
                files[f"{name}, {rows:,} rows"] = path = Path(scratch) / f"{rows}-{name}"
                write_file(path, rows)
        files["one row of 14 MB among 20"] = path = Path(scratch) / "huge.jsonl"
        prompts = ["word " * (HUGE_ROW // 5), *(f"question {number}" for number in range(19))]
        path.write_text("".join(json.dumps({"prompt": p, "completion": "Yes."}) + "\n" for p in prompts))
        for name, path in files.items():
            results[name] = result = alone(train, path, model)
            whole = f", {result['whole_cpu_seconds']:.1f} s in all" if "whole_cpu_seconds" in result else ""
            print(
                f"{name}: {result['outcome']} after {result['cpu_seconds']:.1f} s of CPU{whole}, "
                f"{result['peak_gb']:.2f} GB",
                flush=True,
            )
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", type=int, default=SIZES, metavar="ROWS")
    parser.add_argument("--model")
    main(**vars(parser.parse_args()))
