"""How much the default validation adds to the quickstart. It must stay under 15%.

Run it with `python -m benchmarks.validation [--rounds N] [--model ID]`. Each run has a fresh process and no
cache of replies. `validating_seconds` is timed within one run, and so varies less than the ratio.
"""

import argparse
import time
from typing import Any
from unittest.mock import patch

from benchmarks.measure import Result, alone, middle_round, run_folder
from tunewright import load_adapter, run_recipe
from tunewright.run.recipe import load_recipe
from tunewright.train.monitor import Monitor


def quickstart(safeguard: bool, model: str | None) -> Result:
    spent, validate = [], Monitor.validate

    def timed(*arguments: Any) -> None:
        started = time.perf_counter()
        validate(*arguments)
        spent.append(time.perf_counter() - started)

    changes = {"sft.safeguard": safeguard, "sft+grpo.safeguard": safeguard, "eval.cache": False}
    recipe = load_recipe("quickstart", changes | ({"model": model} if model else {}))
    with run_folder() as out, patch.object(Monitor, "validate", timed):
        started = time.perf_counter()
        run_recipe(recipe, out)
        seconds, weights = time.perf_counter() - started, load_adapter(out).digest()[:12]
    return {
        "seconds": seconds,
        "validations": len(spent),
        "validating_seconds": sum(spent),
        "weights": weights,
    }


def main(rounds: int = 1, model: str | None = None) -> dict[str, Result]:
    sides = {"without": False, "with": True}
    results = middle_round(
        [{name: alone(quickstart, on, model) for name, on in sides.items()} for _ in range(rounds)]
    )
    for name, result in results.items():
        print(f"{name} validation: {result}")
    plain, validated = results.values()
    inside = validated["validating_seconds"] / (validated["seconds"] - validated["validating_seconds"])
    print(
        f"Validation adds {validated['seconds'] / plain['seconds'] - 1:.1%}, or {inside:.1%} within its run."
    )
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--model")
    main(**vars(parser.parse_args()))
