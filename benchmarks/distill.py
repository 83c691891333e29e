"""`distill` on a public data set, measured on its test file.

Run it with `python -m benchmarks.distill TRAIN TEST OUT`. Each row of the two files has an input and then its
answer. The teacher is a loopback server that gives those answers, and is reached through the real client.
`--random` spends the same calls on random inputs, and `--noise 0.1` makes the teacher wrong on a tenth.
"""

import json
import random
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from unittest.mock import patch

import click
import numpy as np

from tunewright import derive_seed, distill, load, read_rows
from tunewright.base.text import as_text
from tunewright.play.json_values import json_fields

SIMILAR_LABELS, SIMILAR_SHARE = 3, 0.8


def read_answers(path: Path) -> dict[str, str]:
    rows = read_rows(path, lambda row, _: list(row.values()))
    return {text.strip(): as_text(answer) for text, answer in rows}


def with_noise(answers: Mapping[str, str], share: float) -> dict[str, str]:
    """Most wrong answers are one of the labels whose inputs have the most similar words."""
    from sklearn.feature_extraction.text import TfidfVectorizer

    labels = sorted(set(answers.values()))
    joined = [" ".join(text for text, said in answers.items() if said == label) for label in labels]
    vectors = TfidfVectorizer(sublinear_tf=True).fit_transform(joined)
    ranks = np.argsort(-(vectors @ vectors.T).toarray())[:, 1:]
    others = {label: [labels[at] for at in row] for label, row in zip(labels, ranks, strict=True)}

    def said(text: str, label: str) -> str:
        draw = random.Random(derive_seed("noise", text))
        if draw.random() >= share:
            return label
        return draw.choice(others[label][: SIMILAR_LABELS if draw.random() < SIMILAR_SHARE else None])

    return {text: said(text, label) for text, label in answers.items()}


@contextmanager
def teacher(answers: Mapping[str, str]) -> Iterator[str]:
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            message = {"role": "assistant", "content": answers[asked["messages"][-1]["content"].strip()]}
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": message}]}).encode())

        def log_message(self, *_: object) -> None:
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/v1"
        server.shutdown()


def measure(run: Path, truth: Mapping[str, str], taught: Mapping[str, str]) -> dict[str, Any]:
    with load(run) as student:
        predictions = student.predict(list(truth))

    def same(answers: Mapping[str, str]) -> Any:
        pairs = zip((each.text or "" for each in predictions), map(answers.__getitem__, truth), strict=True)
        return np.array([(json_fields(said) or said) == (json_fields(due) or due) for said, due in pairs])

    right, agrees, accepted = same(truth), same(taught), np.array([bool(p.accepted) for p in predictions])
    return {
        "accuracy": right.mean(),
        "accepted": accepted.mean(),
        "wrong_among_accepted": 1 - right[accepted].mean() if accepted.any() else None,
        "disagreement_among_accepted": 1 - agrees[accepted].mean() if accepted.any() else None,
    }


@click.command(help=__doc__)
@click.argument("train", type=click.Path(exists=True, path_type=Path))
@click.argument("test", type=click.Path(exists=True, path_type=Path))
@click.argument("out", type=Path)
@click.option("--max-calls", default=3000, show_default=True)
@click.option("--max-error", default=0.05, show_default=True)
@click.option("--noise", default=0.0, help="The share of the inputs on which the teacher is wrong.")
@click.option("--random", "at_random", is_flag=True, help="Choose no input.")
@click.option("--seed", default=0)
def main(train: Path, test: Path, out: Path, noise: float, at_random: bool, **keywords: Any) -> None:
    inputs, truth = read_answers(train), read_answers(test)
    taught = with_noise(inputs | truth, noise) if noise else inputs | truth
    rounds = "tunewright.distillation.rounds"
    started = time.perf_counter(), time.process_time()
    with teacher(taught) as url, patch(f"{rounds}._rank", return_value=None) if at_random else nullcontext():
        result = distill(
            [{"text": text} for text in inputs],
            out,
            teacher="openai-compatible:data-set",
            teacher_url=url,
            system_prompt="Say what the customer wants.",
            **keywords,
        )
    result |= {"seconds": time.perf_counter() - started[0], "cpu_seconds": time.process_time() - started[1]}
    click.echo(json.dumps(result | {"test_file": measure(out, truth, taught)}, indent=2))


if __name__ == "__main__":
    main()
