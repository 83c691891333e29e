"""The CUDA tests, then steps beside TRL and Unsloth on random weights. It downloads nothing."""

import json
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import click
import torch

from benchmarks import random_models
from benchmarks.measure import Result, Setup, alone, default_dtype

MODEL = "Qwen2.5-1.5B"
TESTS = [f"tests/backends/test_torch_{name}.py" for name in ("fixed", "hardware")]
TEST_SECONDS, ALL_SECONDS = 170, 460
TRAINING = ["sft-short", "sft-long", "grpo"]
# Each contender's work, and the package that it needs.
CONTENDERS = {
    "Tunewright": (["decoding", *TRAINING], "tunewright"),
    "TRL": (TRAINING, "trl"),
    "TRL, Liger": (TRAINING[:2], "liger_kernel"),
    "TRL, continuous batching": (["grpo"], "trl"),
    "Unsloth": (TRAINING[:2], "unsloth"),
}


def start(log: Path, *arguments: str, **variables: str) -> subprocess.Popen[bytes]:
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"} | variables
    with log.open("w") as file:
        command = [sys.executable, "-m", *arguments]
        return subprocess.Popen(command, env=environment, stdout=file, stderr=file, start_new_session=True)


def finish(process: subprocess.Popen[bytes], log: Path, deadline: float) -> Result:
    """Wait for a process until the deadline, and return how it ended."""
    try:
        process.wait(max(deadline - time.monotonic(), 0))
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    said = log.read_text(errors="replace").replace(str(Path.home()), "~")
    return {"exit_status": process.returncode, "output": said.splitlines()[-150:]}


@click.command(help=__doc__)
@click.option("--out", type=Path, default="gpu-check.json", show_default=True)
@click.option("--only", multiple=True, type=click.Choice(["tests", *CONTENDERS]))
@click.option("--unsloth-path", help="PYTHONPATH for Unsloth, which needs older libraries than ours.")
def main(out: Path, only: tuple[str, ...], unsloth_path: str | None) -> None:
    if not torch.cuda.is_available():
        raise click.ClickException("torch finds no NVIDIA GPU here.")
    began, chosen = time.monotonic(), only or ("tests", *CONTENDERS)
    setup = Setup("", "cuda", default_dtype("cuda")["dtype"], steps=0)
    versions = {name: version(name) for name in ("torch", "triton", "transformers", "trl") if find_spec(name)}
    report: Result = {"gpu": torch.cuda.get_device_name(), "platform": platform.platform(), **versions}
    report |= {"model": MODEL, "dtype": setup.dtype, "steps": [], "processes": {}, "skipped": {}}
    with tempfile.TemporaryDirectory() as scratch:
        folder, processes = Path(scratch), report["processes"]
        (results := folder / "results").touch()
        started: dict[str, subprocess.Popen[bytes]] = {}
        try:
            if "tests" in chosen:
                workers = str(max(1, min(6, (os.cpu_count() or 1) // 2)))
                started["tests"] = start(
                    folder / "tests", "pytest", "-q", "--tb=short", "-n", workers, *TESTS
                )
                processes["tests"] = finish(started["tests"], folder / "tests", began + TEST_SECONDS)
            model = alone(random_models.build, setup, folder / "model", random_models.SIZES[MODEL])["model"]
            for name, (work, package) in CONTENDERS.items():
                path = {"PYTHONPATH": unsloth_path} if package == "unsloth" and unsloth_path else {}
                if name in chosen and (path or find_spec(package)):
                    arguments = name, model, setup.dtype, str(results), *work
                    started[name] = start(folder / name, "benchmarks.gpu_steps", *arguments, **path)
                    if name == "Tunewright":  # first, so that a slow rival cannot use up its time
                        finish(started[name], folder / name, began + ALL_SECONDS)
                elif name in chosen:
                    report["skipped"][name] = f"pip install {package.replace('_', '-')}"
            for name, process in started.items():
                processes[name] = finish(process, folder / name, began + ALL_SECONDS)
        except Exception as error:
            processes["gpu-check"] = {
                "exit_status": 1,
                "output": [repr(error).replace(str(Path.home()), "~")],
            }
        finally:
            for name, process in started.items():  # Ctrl-C does not reach them
                finish(process, folder / name, 0)
            report["steps"] = [json.loads(line) for line in results.read_text().splitlines()]
            out.write_text(json.dumps(report, indent=2))
    summarise(report, out)


def summarise(report: Result, out: Path) -> None:
    for line in sorted(report["steps"], key=lambda line: line["work"]):
        figure = line.get("error") or f"{1000 * line['seconds']:,.1f} ms, {line['peak_gb']} GB"
        click.echo(f"{line['work']}: {line['contender']}: {figure}")
    for name, command in report["skipped"].items():
        click.echo(f"{name} was left out. To compare with it: {command}")
    if tests := report["processes"].get("tests"):
        click.echo(f"tests: {''.join(tests['output'][-1:])}")
    failed = [name for name, process in report["processes"].items() if process["exit_status"]]
    click.echo(
        f"Wrote {out}." + (f" These failed or ran out of time: {'; '.join(failed)}." if failed else "")
    )
    sys.exit(bool(failed) or any("error" in line for line in report["steps"]))


if __name__ == "__main__":
    main()
