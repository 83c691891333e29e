"""Every benchmark, each beside its peer, in one run."""

import json
import platform
import tempfile
from collections.abc import Callable, Iterator, Sequence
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
    operations,
    predict,
    quality,
    random_models,
    sales_step,
    serve_latency,
    sft_step,
)
from benchmarks.data_check import write_file
from benchmarks.measure import Result, Setup, alone, default_dtype, middle_round
from tunewright.adapters.models import SMALL_MODEL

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
    "serve-16": (lambda setup: serve_latency.compare(setup, clients=16), ["adapter"]),
    "operations": (operations.compare, []),
    "mlx": (mlx_grpo.compare, []),
    "scaling": (scaling, []),
    "long-run": (lambda setup: {"tiny model": alone(grpo_step.long_run, setup)}, []),
    "quality": (quality.compare, []),
}
TIMED_BESIDE_A_PEER = ("grpo", "long-replies", "sft", "predict", "serve", "serve-16")
ON_RANDOM_MODELS = ("grpo", "long-replies", "sft")
ROUNDS = 3


def on_random_models(setup: Setup, names: Sequence[str]) -> Iterator[tuple[str, str, Setup]]:
    for model, sizes in random_models.SIZES.items():
        with tempfile.TemporaryDirectory() as scratch:
            built = alone(random_models.build, setup, Path(scratch, "model"), sizes)["model"]
            write_file(rows := Path(scratch, "rows.csv"), 1000, words=grpo_step.WORDS)
            for name in names:
                yield f"{name}, {model}", name, replace(setup, model=built, banking77=setup.banking77 or rows)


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
@click.option("--model", help=f"By default {SMALL_MODEL} on a CPU, and random weights on a GPU.")
@click.option("--device", default="cpu", show_default=True, help="cpu or cuda.")
@click.option("--dtype", type=click.Choice(["float32", "bfloat16"]), help="By default, Tunewright's choice.")
@click.option(
    "--rounds", type=click.IntRange(1), help=f"Turns for each contender. On a CPU, {ROUNDS} by default."
)
@click.option("--steps", default=3, show_default=True, help="Steps to time, after one of warm-up.")
@click.option("--rows", default=200, show_default=True, help="Rows to evaluate.")
@click.option("--banking77", type=click.Path(exists=True, path_type=Path), help="BANKING77's train.csv.")
@click.option("--adapter", type=click.Path(exists=True, path_type=Path), help="A should-respond run.")
@click.option("--sales-adapter", type=click.Path(exists=True, path_type=Path), help="Where `sales` starts.")
@click.option("--banking-adapter", type=click.Path(exists=True, path_type=Path), help="A BANKING77 run.")
@click.option("--out", type=Path, help="Also keep every figure here, as JSON.")
def main(only: tuple[str, ...], rounds: int | None, out: Path | None, **values: Any) -> None:
    on_gpu = values["device"] != "cpu"
    dtype = values["dtype"] or alone(default_dtype, values["device"])["dtype"]
    setup = Setup(**values | {"dtype": dtype, "model": values["model"] or SMALL_MODEL})
    versions = {name: version(name) for name in ("tunewright", "torch", "transformers", "trl")}
    record: Result = {"setup": asdict(setup), "platform": platform.platform(), "versions": versions}
    if on_gpu and not values["model"]:
        work = on_random_models(setup, only or ON_RANDOM_MODELS)
    else:
        work = ((name, name, setup) for name in only or BENCHMARKS)
    for title, name, setup in work:
        run, needs = BENCHMARKS[name]
        if missing := [flag for flag in needs if not getattr(setup, flag)]:
            click.echo(f"{title}: skipped, since it needs --{missing[0].replace('_', '-')}")
            continue
        repeats = rounds or (ROUNDS if name in TIMED_BESIDE_A_PEER and not on_gpu else 1)
        contenders = record[title] = middle_round([run(setup) for _ in range(repeats)])
        for contender, result in contenders.items():
            click.echo(f"{title}: {contender}: {describe(result, next(iter(contenders.values())))}")
        if out:
            out.write_text(json.dumps(record, indent=2, default=str))


if __name__ == "__main__":
    main()
