"""What the grouping of related rows costs: its share of the time before the first step, and its growth.

Run it with `python -m benchmarks.grouping [ROWS]...`. The share is measured at the first size, on a tiny
random model, which loads quickly and so makes the share larger than a real one would.
"""

import json
import random
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest.mock import patch

from benchmarks import first_step
from benchmarks.data_check import WORDS, write_file
from benchmarks.measure import Result, alone
from tunewright import Context, Job, Settings
from tunewright.base import related

SIZES = (100_000, 1_000_000)
TURNS = 4


def write_turns(path: Path, rows: int) -> None:
    """A log with one row for each turn of a chat, and a customer who has five chats."""
    draw, messages = random.Random(0), []
    with path.open("w", encoding="utf-8") as file:
        for number in range(rows):
            messages = messages if number % TURNS else []
            messages += [
                {"role": r, "content": " ".join(draw.choices(WORDS, k=15))} for r in ("user", "assistant")
            ]
            file.write(json.dumps({"messages": messages, "customer_id": number // (5 * TURNS)}) + "\n")


FILES: dict[str, Callable[[Path, int], None]] = {
    "labels.csv": write_file,
    "chats.jsonl": write_file,
    "turns.jsonl": write_turns,
}


def clocked(spans: list[tuple[float, float]]) -> ExitStack:
    """Note when each call that groups rows starts and ends, in whichever module it is made."""

    def timed(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            started, result = time.process_time(), function(*arguments)
            spans.append((started, time.process_time()))
            return result

        return call

    stack = ExitStack()
    for name, module in list(sys.modules.items()):
        for function in (related.find_groups, related.related_keys, related.is_related):
            if name.startswith("tunewright") and module is not related and hasattr(module, function.__name__):
                stack.enter_context(patch.object(module, function.__name__, timed(function)))
    return stack


def share(path: Path, model: str) -> Result:
    spans: list[tuple[float, float]] = []
    with clocked(spans):
        whole = first_step.train(path, model)["cpu_seconds"]
    grouping = sum(end - start for start, end in spans if end <= whole)
    return {"cpu_seconds": whole, "grouping_seconds": grouping, "added": grouping / (whole - grouping)}


def growth(path: Path) -> Result:
    spans: list[tuple[float, float]] = []
    with clocked(spans), Context(Settings(data=str(path))) as context:
        Job(context).examples("train")
    return {"grouping_seconds": sum(end - start for start, end in spans)}


def main(sizes: Sequence[int] = SIZES) -> dict[str, Result]:
    results = {}
    with tempfile.TemporaryDirectory() as scratch:
        model = alone(first_step.make_model, Path(scratch) / "model")["model"]
        for name, write in FILES.items():
            for rows in sizes:
                write(path := Path(scratch) / name, rows)
                results[f"{name}, {rows:,} rows"] = result = alone(growth, path)
                line = f"{1e6 * result['grouping_seconds'] / rows:.1f} µs of CPU a row"
                if rows == sizes[0]:
                    result |= alone(share, path, model)
                    line += (
                        f"; adds {result['added']:.0%}, for {result['cpu_seconds']:.1f} s to the first step"
                    )
                print(f"{name}, {rows:,} rows: {line}", flush=True)
    return results


if __name__ == "__main__":
    main([int(size) for size in sys.argv[1:]] or SIZES)
