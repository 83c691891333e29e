"""One decision through `serve` for either student, and `predict` beside sentence-transformers' `encode`.

    python -m benchmarks.decisions TEST.csv ENCODER_RUN [DECODER_RUN]

Both runs have learned the labels of TEST.csv. Every text is new to the server, so no cache helps.
"""

import time
from collections.abc import Sequence
from pathlib import Path
from statistics import median

import click
from openai import OpenAI

from benchmarks.deferring import halves
from benchmarks.measure import Result, alone
from benchmarks.serve_latency import TUNEWRIGHT, running
from tunewright import load, load_adapter

DECISIONS, WARM_UP, TURNS = 200, 10, 3


def decide(run: str, texts: Sequence[str], labels: Sequence[str]) -> Result:
    """The median milliseconds of a request from the `openai` client, on each route."""
    choices = [{"value": label} for label in labels]
    question = {"type": "choice", "instructions": "Which intent is it?", "choices": choices}
    with running([*TUNEWRIGHT, "serve", f"tuned={run}"]) as (server, _):
        client = OpenAI(base_url=str(server.base_url.join("v1")), api_key="none")
        routes = {
            "chat": lambda text: client.chat.completions.create(
                model="tuned", messages=[{"role": "user", "content": text}]
            ),
            "decisions": lambda text: client.decisions.create(
                model="tuned", input=text, questions=[question]
            ),
        }
        times: dict[str, list[float]] = {route: [] for route in routes}
        for number, text in enumerate(texts[: len(routes) * (WARM_UP + DECISIONS)]):
            route, started = list(routes)[number % len(routes)], time.perf_counter()
            routes[route](text)
            times[route].append(1000 * (time.perf_counter() - started))
    return {route: round(median(each[WARM_UP:]), 1) for route, each in times.items()}


def predict(run: str, texts: Sequence[str]) -> Result:
    with load(run) as adapter:
        adapter.predict(texts[:WARM_UP])
        started = time.perf_counter()
        adapter.predict(texts)
        return {"rate": len(texts) / (time.perf_counter() - started)}


def encode(run: str, texts: Sequence[str], batch_size: int) -> Result:
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(load_adapter(run).base_model)
    model.encode(list(texts[:WARM_UP]))
    started = time.perf_counter()
    model.encode(list(texts), batch_size=batch_size)
    return {"rate": len(texts) / (time.perf_counter() - started)}


@click.command(help=__doc__)
@click.argument("test", type=click.Path(exists=True, path_type=Path))
@click.argument("encoder_run")
@click.argument("decoder_run", required=False)
def main(test: Path, encoder_run: str, decoder_run: str | None) -> None:
    rows = [row for half in halves(test) for row in half]
    texts, labels = [row["text"] for row in rows], sorted({row["label"] for row in rows})
    for run in filter(None, [encoder_run, decoder_run]):
        click.echo(f"{run}, milliseconds a decision: {decide(run, texts, labels)}")
    contenders = {"predict": (predict,)} | {f"encode, {size} at a time": (encode, size) for size in (32, 128)}
    turns = [
        {name: alone(work, encoder_run, texts, *more)["rate"] for name, (work, *more) in contenders.items()}
        for _ in range(TURNS)
    ]
    for name in contenders:
        click.echo(f"{name}: {median(turn[name] for turn in turns):,.0f} rows a second")


if __name__ == "__main__":
    main()
