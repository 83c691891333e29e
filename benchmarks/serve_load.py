"""Whether a cascade's clients hold each other up, with a tiny adapter and a fallback on loopback.

Run it with `python -m benchmarks.serve_load audits` or `python -m benchmarks.serve_load patterns`.
Each prints its figures, and exits with 1 if it misses its target.
"""

import json
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from statistics import median

import click
import httpx2

from benchmarks.serve_latency import TUNEWRIGHT, running
from tests.judge_server import JudgeServer, judge_server
from tests.label_files import label_rows, with_threshold, write_csv
from tunewright import train_adapter
from tunewright.testing import make_tiny_model

BACKTRACKING = {"type": "string", "pattern": "^([A-Za-z]+ ?)*$"}
ANSWER = "Your order has been shipped and will arrive tomorrow."


@contextmanager
def cascade(*flags: object) -> Iterator[tuple[httpx2.Client, JudgeServer]]:
    """A server whose adapter `sure` accepts every request, and whose adapter `unsure` defers every one."""
    with tempfile.TemporaryDirectory() as scratch, judge_server() as fallback:
        folder = Path(scratch)
        rows = write_csv(folder / "rows.csv", label_rows(range(40)))
        run = train_adapter(
            folder / "run", data=rows, model=make_tiny_model(folder / "model"), steps=1
        ).folder
        adapters = [with_threshold(run, folder / "sure", 1e-9), with_threshold(run, folder / "unsure", 1.1)]
        behind = ["--fallback", "openai-compatible:large", "--fallback-url", fallback.url]
        with running([*TUNEWRIGHT, "serve", *adapters, "--backend", "torch", *behind, *flags]) as (client, _):
            yield client, fallback


def ask(client: httpx2.Client, model: str, **values: object) -> tuple[int, float]:
    """The status of one request, and its seconds."""
    request = {"model": model, "messages": [{"role": "user", "content": "301 b"}], **values}
    started = time.perf_counter()
    status = client.post("/v1/chat/completions", json=request).status_code
    return status, time.perf_counter() - started


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.option("--seconds", default=15, show_default=True)
@click.option(
    "--fallback-seconds", default=1.0, show_default=True, help="The time of the fallback's answers."
)
def audits(seconds: int, fallback_seconds: float) -> None:
    """With --audit 1 at 20 requests a second, a tenth of them deferred, no deferral may fail."""
    timeout = f"fallback.timeout={3 * fallback_seconds}"
    with cascade("--audit", 1, "-o", timeout) as (client, fallback), ThreadPoolExecutor(64) as pool:
        fallback.script = lambda _: time.sleep(fallback_seconds) or "first"
        ask(client, "sure")
        started, requests = time.perf_counter(), []
        for number in range(20 * seconds):
            time.sleep(max(started + number / 20 - time.perf_counter(), 0))
            requests.append(pool.submit(ask, client, "sure" if number % 10 else "unsure"))
        statuses, times = zip(*(request.result() for request in requests[::10]), strict=True)
        audited = len(fallback.requests) - len(statuses)
    failed = sum(status != 200 for status in statuses)
    click.echo(f"{failed} of {len(statuses)} deferrals failed, and {audited} audits were sent meanwhile.")
    click.echo(f"A deferral took {median(times):.2f} s at the median, and {max(times):.2f} s at most.")
    sys.exit(failed > 0)


@main.command()
@click.option("--requests", default=200, show_default=True, help="Timed in each of three rounds, both ways.")
def patterns(requests: int) -> None:
    """While one client sends a pattern that backtracks, the others' median latency may at most double."""
    form = {"type": "json_schema", "json_schema": {"name": "words", "schema": BACKTRACKING}}
    usual: list[float] = []
    beside: list[float] = []
    statuses: list[int] = []

    def keep_sending(done: threading.Event) -> None:
        while not done.is_set():
            statuses.append(ask(client, "unsure", response_format=form)[0])

    with cascade() as (client, fallback), ThreadPoolExecutor(1) as pool:
        fallback.script = lambda _: time.sleep(0.02) or json.dumps(ANSWER)
        ask(client, "sure")
        for _ in range(3):
            usual += [ask(client, "sure")[1] for _ in range(requests)]
            sender = pool.submit(keep_sending, done := threading.Event())
            beside += [ask(client, "sure")[1] for _ in range(requests)]
            done.set()
            sender.result()
    ratio = median(beside) / median(usual)
    click.echo(
        f"The median is {median(usual) * 1000:.1f} ms alone, and {ratio:.2f} times that beside the pattern."
    )
    click.echo(f"The pattern was sent {len(statuses)} times, and got the statuses {sorted(set(statuses))}.")
    sys.exit(ratio > 2)


if __name__ == "__main__":
    main()
