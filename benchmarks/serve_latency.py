"""should-respond decisions over HTTP: `serve` beside llama-server with an f16 GGUF.

Use a llama.cpp that was built for this CPU. conda-forge's x86 build can lack AVX2 and F16C, and is then far
slower than it should be; the `system_info` line of its log tells.
"""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from statistics import median, quantiles

import httpx2
import psutil

from benchmarks.evaluation import MAX_TOKENS, open_job
from benchmarks.floor import beside_floor, end_step
from benchmarks.measure import Result, Setup, alone
from tunewright import Example, InputError, RunError
from tunewright.chat.model import Sampling
from tunewright.play.player import Player
from tunewright_tasks.should_respond import read_action
from tunewright_tasks.should_respond.rows import END

DECISIONS = 50  # at most, after one of warm-up
TUNEWRIGHT = [sys.executable, "-m", "tunewright"]


@contextmanager
def running(command: Sequence[object]) -> Iterator[tuple[httpx2.Client, psutil.Process]]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    arguments = [*map(str, command), "--port", str(port)]
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(arguments, stdout=log, stderr=log) as process,
        httpx2.Client(base_url=f"http://127.0.0.1:{port}", timeout=300) as client,
    ):
        try:
            while not _is_ready(client):
                if process.poll() is not None:
                    log.seek(0)
                    raise RunError(f"{arguments[0]} stopped: {log.read()[-500:]}")
                time.sleep(0.2)
            yield client, psutil.Process(process.pid)
        finally:
            process.terminate()


def _is_ready(client: httpx2.Client) -> bool:
    try:
        return client.get("/health").is_success
    except httpx2.TransportError:
        return False


def decide(command: Sequence[object], examples: Sequence[Example], clients: int) -> Result:
    """Every prompt is new, so a server's cache can save only the rules that they share."""

    def ask(example: Example) -> tuple[float, str | None]:
        request = {"model": "tuned", "messages": example.messages, "temperature": 0, "stop": [END]}
        started = time.perf_counter()
        reply = client.post("/v1/chat/completions", json=request | {"max_tokens": MAX_TOKENS})
        said = reply.raise_for_status().json()["choices"][0]["message"]["content"]
        return time.perf_counter() - started, read_action(said + END)

    with running(command) as (client, process), ThreadPoolExecutor(clients) as pool:
        ask(examples[0])
        started = time.perf_counter()
        seconds, actions = zip(*pool.map(ask, examples[1:]), strict=True)
        rate = len(seconds) / (time.perf_counter() - started)
        resident = process.memory_info().rss / 1e9
    times = {"seconds": median(seconds), "p90": quantiles(seconds, n=10)[-1], "per_second": rate}
    return times | {"resident_gb": resident, "actions": actions}


def decide_in_process(setup: Setup) -> Result:
    """The same decisions without a server, where their products can be counted."""
    job = open_job(setup)
    model = job.context.load_model()
    model.add_adapter("tuned", str(setup.adapter))
    player = Player(job.task, model, Sampling(MAX_TOKENS), "tuned")
    for example in job.examples("test", DECISIONS + 1):
        job.context.wait(player.play(example, 0))
        end_step()
    return {}


def compare(setup: Setup, clients: int = 1) -> dict[str, Result]:
    if shutil.which("llama-server") is None:
        raise InputError("This benchmark needs llama-server on the PATH. Install llama.cpp.")
    examples = open_job(setup).examples("test", max(DECISIONS, 10 * clients) + 1)
    options = [part for key, value in setup.backend_options().items() for part in ("-o", f"{key}={value}")]
    ours = [*TUNEWRIGHT, "serve", f"tuned={setup.adapter}", "--backend", "torch", *options]
    threads = os.environ.get("OMP_NUM_THREADS") or psutil.cpu_count(logical=False)  # as torch picks them
    with tempfile.TemporaryDirectory() as scratch:
        gguf = Path(scratch, "model.gguf")
        export = [*TUNEWRIGHT, "export", str(setup.adapter), "--format", "gguf", "--out", str(gguf)]
        subprocess.run(export, check=True, stdout=sys.stderr)
        layers = 0 if setup.device == "cpu" else 999
        peer = ["llama-server", "-m", gguf, "--threads", threads, "--gpu-layers", layers]
        peer += ["--parallel", clients, "--ctx-size", 512 * clients]
        servers = {"tunewright": ours, "llama-server, f16": peer}
        results = {name: decide(command, examples, clients) for name, command in servers.items()}
    if clients == 1:
        results["tunewright"]["floor_s"] = alone(beside_floor, decide_in_process, setup)["floor_s"]
    expected = results["tunewright"]["actions"]
    for result in results.values():
        same = sum(a == b for a, b in zip(result.pop("actions"), expected, strict=True))
        result["same_answers"] = f"{same}/{len(expected)}"
    return results
