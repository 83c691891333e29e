"""Each contender runs alone in a fresh process, so that its peak memory is its own."""

import contextlib
import json
import multiprocessing
import os
import resource
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

Result = dict[str, Any]


@dataclass(frozen=True)
class Setup:
    model: str
    device: str
    dtype: str
    steps: int  # measured after one step of warm-up
    rows: int = 200
    banking77: Path | None = None
    adapter: Path | None = None
    sales_adapter: Path | None = None
    banking_adapter: Path | None = None

    def backend_options(self, **more: Any) -> dict[str, Any]:
        options = {"device": self.device, "dtype": self.dtype, **more}
        return {f"backend.{key}": value for key, value in options.items()}


def default_dtype(device: str) -> Result:
    """The precision that Tunewright picks on this device."""
    from tunewright_backends.torch.hardware import pick_device, pick_dtype

    return {"dtype": str(pick_dtype("auto", pick_device(device))).removeprefix("torch.")}


def middle_round(rounds: Sequence[dict[str, Result]]) -> dict[str, Result]:
    """Each contender's round with the median time, and how its time and its ratio to the first varied."""
    first, merged = next(iter(rounds[0])), dict(rounds[0])
    for name in [name for name in merged if len(rounds) > 1 and "seconds" in merged[name]]:
        results = sorted((each[name] for each in rounds), key=lambda result: result["seconds"])
        merged[name] = results[len(results) // 2] | {"spread_s": _span([r["seconds"] for r in results])}
        if name != first:
            merged[name]["ratios"] = _span(
                [each[name]["seconds"] / each[first]["seconds"] for each in rounds]
            )
    return merged


def _span(values: Sequence[float]) -> str:
    return f"{min(values):.3g} to {max(values):.3g}"


def alone(contender: Callable[..., Result], *arguments: Any, **keywords: Any) -> Result:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measured, contender, arguments, keywords).result()


def _measured(contender: Callable[..., Result], arguments: Sequence[Any], keywords: Result) -> Result:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    with contextlib.redirect_stdout(sys.stderr):
        result = contender(*arguments, **keywords)
    return {"peak_gb": peak_gb()} | result


def peak_gb() -> float:
    """Of the GPU where one was used, and otherwise of the process."""
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        return float(torch.cuda.max_memory_allocated()) / 1e9
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9


def step_times(seconds: Sequence[float]) -> Result:
    return {"seconds": median(seconds[1:]), "steps": [round(value, 4) for value in seconds]}


@contextlib.contextmanager
def run_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as scratch:
        yield Path(scratch) / "run"


def logged_steps(folder: Path) -> list[Result]:
    lines = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    return [line for line in lines if "seconds" in line]


def count_same_answers(results: dict[str, Result]) -> dict[str, Result]:
    """Replace each contender's `answers` with how many of them equal the first contender's."""
    expected = next(iter(results.values()))["answers"]
    for result in results.values():
        same = sum(a == b for a, b in zip(result.pop("answers"), expected, strict=True))
        result["same_answers"] = f"{same}/{len(expected)}"
    return results
