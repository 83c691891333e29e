"""Every benchmark, each beside its peer, in one run."""

import json
import platform
from collections.abc import Callable
from dataclasses import asdict, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import click

from benchmarks import (
    evaluation,
    floor,
    grpo_step,
    mlx_grpo,
    predict,
    quality,
    sales_step,
    serve_latency,
    sft_step,
)
from benchmarks.measure import Result, Setup, alone
from tunewright import SMALL_MODEL

Contenders = dict[str, Result]  # the first is the one that the others are compared with


def grpo(setup: Setup, prompt: int, reply: int) -> Contenders:
    return {
        "tunewright": alone(floor.beside_floor, grpo_step.ours, setup, prompt, reply),
        "TRL": alone(grpo_step.trl, setup, prompt, reply),
    }


def sft(setup: Setup) -> Contenders:
    return {"tunewright": alone(floor.beside_floor, sft_step.ours, setup), "TRL": alone(sft_step.trl, setup)}


def sales(setup: Setup) -> Contenders:
    return {
        "torch": alone(floor.beside_floor, sales_step.step, setup, "torch"),
        "trl": alone(sales_step.step, setup, "trl"),
    }


def scaling(setup: Setup) -> Contenders:
    once = replace(setup, steps=1)
    return {
        "1 example, 4 replies": alone(grpo_step.ours, setup, 100, 16, group=4),
        "10x the replies": alone(grpo_step.ours, once, 100, 16, group=40),
        "10x the examples": alone(grpo_step.ours, once, 100, 16, group=4, examples=10),
        "2,048-token prompt, 16 replies of 32": alone(grpo_step.ours, once, 2048, 32, group=16),
    }


# Each benchmark, and the flags that it cannot do without.
BENCHMARKS: dict[str, tuple[Callable[[Setup], Contenders], list[str]]] = {
    "floor": (lambda setup: {"hardware": alone(floor.rates, setup)}, []),
    "grpo": (lambda setup: grpo(setup, 400, 32), []),
    "long-replies": (lambda setup: grpo(setup, 40, 256), []),
    "sft": (sft, ["banking77"]),
    "sales": (sales, []),
    "eval": (evaluation.compare, ["adapter"]),
    "predict": (predict.compare, ["banking77", "banking_adapter"]),
    "predict-memory": (predict.memory, []),
    "serve": (serve_latency.compare, ["adapter"]),
    "mlx": (mlx_grpo.compare, []),
    "scaling": (scaling, []),
    "long-run": (lambda setup: {"tiny model": alone(grpo_step.long_run, setup)}, []),
    "quality": (quality.compare, []),
}


def describe(result: Result, first: Result) -> str:
    facts = []
    for key, unit in (("seconds", "s"), ("peak_gb", "GB")):
        if key in result:
            ratio = f" ({result[key] / first[key]:.2f}x)" if result is not first and key in first else ""
            facts.append(f"{result[key]:.3g} {unit}{ratio}")
    rest = {key: value for key, value in result.items() if key not in ("seconds", "peak_gb", "steps")}
    return ", ".join(
        [*facts, *(f"{k} {round(v, 3) if isinstance(v, float) else v}" for k, v in rest.items())]
    )


@click.command(help=__doc__)
@click.option("--only", multiple=True, type=click.Choice(list(BENCHMARKS)))
@click.option("--model", default=SMALL_MODEL, show_default=True)
@click.option("--device", default="cpu", show_default=True, help="cpu or cuda.")
@click.option("--dtype", type=click.Choice(["float32", "bfloat16"]), default="float32", show_default=True)
@click.option("--steps", default=3, show_default=True, help="Steps to time, after one of warm-up.")
@click.option("--rows", default=200, show_default=True, help="Rows to evaluate.")
@click.option("--banking77", type=click.Path(exists=True, path_type=Path), help="BANKING77's train.csv.")
@click.option("--adapter", type=click.Path(exists=True, path_type=Path), help="A should-respond run.")
@click.option("--sales-adapter", type=click.Path(exists=True, path_type=Path), help="Where `sales` starts.")
@click.option("--banking-adapter", type=click.Path(exists=True, path_type=Path), help="A BANKING77 run.")
@click.option("--out", type=Path, help="Also keep every figure here, as JSON.")
def main(only: tuple[str, ...], out: Path | None, **values: Any) -> None:
    setup = Setup(**values)
    versions = {name: version(name) for name in ("tunewright", "torch", "transformers", "trl")}
    record: Result = {"setup": asdict(setup), "platform": platform.platform(), "versions": versions}
    for name in only or BENCHMARKS:
        run, needs = BENCHMARKS[name]
        if missing := [flag for flag in needs if not getattr(setup, flag)]:
            click.echo(f"{name}: skipped, since it needs --{missing[0].replace('_', '-')}")
            continue
        contenders = record[name] = run(setup)
        for contender, result in contenders.items():
            click.echo(f"{name}: {contender}: {describe(result, next(iter(contenders.values())))}")
        if out:
            out.write_text(json.dumps(record, indent=2, default=str))


if __name__ == "__main__":
    main()
