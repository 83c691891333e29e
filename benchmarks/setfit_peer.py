"""SetFit on the rows that `benchmarks.students` wrote, with the same encoder: its accuracy and its time.

    python -m benchmarks.setfit_peer DIR/train.csv DATA/banking77/test.csv [--iterations 20]

It needs `pip install setfit`, and nothing of Tunewright, so it may run in an environment of its own.
"""

import argparse
import csv
import tempfile
import time

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


def read(path: str) -> dict[str, list[str]]:
    with open(path, encoding="utf-8", newline="") as file:  # noqa: PTH123
        rows = list(csv.DictReader(file))
    return {"text": [row["text"] for row in rows], "label": [row["category"] for row in rows]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("train")
    parser.add_argument("test")
    parser.add_argument("--iterations", type=int, default=20, help="pairs of each kind for a row")
    parser.add_argument("--seed", type=int, default=0)
    asked, started = parser.parse_args(), time.perf_counter()
    from datasets import Dataset
    from setfit import SetFitModel, Trainer, TrainingArguments

    model, test = SetFitModel.from_pretrained(ENCODER), read(asked.test)
    with tempfile.TemporaryDirectory() as scratch:
        settings = TrainingArguments(
            scratch, num_iterations=asked.iterations, seed=asked.seed, save_strategy="no", report_to="none"
        )
        Trainer(model, settings, Dataset.from_dict(read(asked.train))).train()
    print(f"train: {time.perf_counter() - started:.0f} s, {time.process_time():.0f} CPU s")
    right = [said == due for said, due in zip(model.predict(test["text"]), test["label"], strict=True)]
    print(f"accuracy {sum(right) / len(right):.4f}")


if __name__ == "__main__":
    main()
