"""`predict` beside batched `generate` with the same adapter, and its memory as the file grows."""

import csv
import random
import tempfile
import time
from pathlib import Path

from benchmarks.data_check import write_file
from benchmarks.first_step import make_model
from benchmarks.measure import Result, Setup, alone, count_same_answers
from benchmarks.peer import batched_generate, load_network
from tunewright import load, predict_file, train_adapter
from tunewright.chat.template import load_template

MAX_TOKENS = 24
SIZES = (10_000, 100_000)


def questions(setup: Setup) -> list[str]:
    with setup.banking77.open(encoding="utf-8", newline="") as file:
        return random.Random(0).sample([row["text"].strip() for row in csv.DictReader(file)], setup.rows)


def ours(setup: Setup) -> Result:
    texts = questions(setup)
    with load(setup.banking_adapter, backend="torch", options=setup.backend_options()) as adapter:
        started = time.perf_counter()
        answers = [prediction.text for prediction in adapter.predict(texts)]
        return {"seconds": time.perf_counter() - started, "answers": answers}


def generate(setup: Setup, batch_size: int) -> Result:
    from peft import PeftModel

    template, texts = load_template(setup.model), questions(setup)
    model = PeftModel.from_pretrained(
        load_network(setup), setup.banking_adapter / "adapter"
    ).merge_and_unload()
    started = time.perf_counter()
    prompts = [template.prompt([{"role": "user", "content": text}])[0] for text in texts]
    answers = batched_generate(model, template, prompts, batch_size, max_new_tokens=MAX_TOKENS)
    return {"seconds": time.perf_counter() - started, "answers": answers}


def compare(setup: Setup) -> dict[str, Result]:
    peers = {f"generate, {size} at a time": alone(generate, setup, size) for size in (32, 64)}
    return count_same_answers({"tunewright": alone(ours, setup)} | peers)


def train(folder: Path, model: str) -> Result:
    write_file(folder / "labels.csv", 200)
    train_adapter(folder / "run", data=folder / "labels.csv", model=model, steps=40)
    return {}


def label(folder: Path, rows: int) -> Result:
    write_file(path := folder / f"{rows}.csv", rows)
    started = time.perf_counter()
    counts = predict_file(folder / "run", path, folder / f"{rows}-labelled.csv")
    return {"seconds": time.perf_counter() - started, "errors": counts["errors"]}


def memory(setup: Setup) -> dict[str, Result]:
    """Growth shows best beside a tiny model's small needs."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        alone(train, folder, alone(make_model, folder / "model")["model"])
        return {f"{rows:,} rows": alone(label, folder, rows) for rows in SIZES}
