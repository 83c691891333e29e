"""The whole loop on BANKING77: train on a few rows, serve more, and train again on what was deferred.

Run it with `python -m benchmarks.cascade_loop FOLDER OUT`, where FOLDER holds train.csv and test.csv. The
larger model is a loopback server that answers with the data set's labels, so it is never wrong. Each adapter
is calibrated on one half of the test file, and measured on the other.
"""

import csv
import json
import random
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import click
from openai import OpenAI

from benchmarks.measure import Result
from tunewright import calibrate_adapter, load, train_adapter
from tunewright.adapters.models import SMALL_MODEL
from tunewright_publish import serve_adapters

Rows = Sequence[Mapping[str, str]]
CLIENTS = 64


def shuffled_rows(path: Path) -> Rows:
    with path.open(encoding="utf-8", newline="") as file:
        rows = [{"text": text.strip(), "label": label} for text, label in list(csv.reader(file))[1:]]
    return random.Random(0).sample(rows, len(rows))


def halves(path: Path) -> tuple[Rows, Rows]:
    rows = shuffled_rows(path)
    return rows[::2], rows[1::2]


@contextmanager
def oracle(rows: Rows) -> Iterator[str]:
    labels = {row["text"]: row["label"] for row in rows}

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            message = {"role": "assistant", "content": labels[asked["messages"][-1]["content"]]}
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(
                json.dumps({"choices": [{"message": message, "finish_reason": "stop"}]}).encode()
            )

        def log_message(self, *_: object) -> None:
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = CLIENTS

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/v1"
        server.shutdown()


def shares(accepted: Sequence[bool], right: Sequence[bool]) -> Result:
    kept = [is_right for is_right, is_accepted in zip(right, accepted, strict=True) if is_accepted]
    return {
        "deferred": 1 - len(kept) / len(right),
        "error_among_accepted": kept.count(False) / max(len(kept), 1),
    }


def calibrate_and_measure(run: Path, test: Path, max_error: float) -> Result:
    calibration_rows, rows = halves(test)
    if problem := calibrate_adapter(run, data=calibration_rows, max_error=max_error).get("problem"):
        raise click.ClickException(problem)
    with load(run) as adapter:
        answers = adapter.predict([row["text"] for row in rows])
    right = [answer.text == row["label"] for answer, row in zip(answers, rows, strict=True)]
    return shares([bool(answer.accepted) for answer in answers], right) | {
        "accuracy": sum(right) / len(right)
    }


def serve(run: Path, rows: Rows, record: Path) -> Result:
    fallback = "openai-compatible:oracle"
    with (
        oracle(rows) as url,
        serve_adapters({"small": run}, port=0, fallback=fallback, fallback_url=url, record=record) as server,
        OpenAI(base_url=server.url, api_key="none") as client,
        ThreadPoolExecutor(CLIENTS) as pool,
    ):
        asked = ([{"role": "user", "content": row["text"]}] for row in rows)
        replies = list(
            pool.map(lambda each: client.chat.completions.create(model="small", messages=each), asked)
        )
    right = [
        reply.choices[0].message.content == row["label"] for reply, row in zip(replies, rows, strict=True)
    ]
    return shares([reply.answered_by == "small" for reply in replies], right)


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, path_type=Path))
@click.argument("out", type=Path)
@click.option("--model", default=SMALL_MODEL, show_default=True)
@click.option("--first-rows", default=770, show_default=True)
@click.option("--served-rows", default=3000, show_default=True)
@click.option("--max-error", default=0.05, show_default=True)
@click.option("--epochs", type=float, help="For the second training. By default they are fitted to the rows.")
def main(
    folder: Path,
    out: Path,
    model: str,
    first_rows: int,
    served_rows: int,
    max_error: float,
    epochs: float | None,
) -> None:
    rows, record = shuffled_rows(folder / "train.csv"), out / "deferred.jsonl"
    first, served = rows[:first_rows], rows[first_rows : first_rows + served_rows]
    settings = {"model": model, "options": {"test_share": 0, "validation_share": 0}}
    before = train_adapter(out / "before", data=first, **settings).folder
    click.echo(f"before: {calibrate_and_measure(before, folder / 'test.csv', max_error)}")
    click.echo(f"served: {serve(before, served, record)}")
    after = train_adapter(out / "after", data=[first, record], epochs=epochs, **settings).folder
    click.echo(f"after: {calibrate_and_measure(after, folder / 'test.csv', max_error)}")


if __name__ == "__main__":
    main()
