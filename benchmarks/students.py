"""One job from file to verdict, with default settings: its figures beside its rivals', and its time.

    python -m benchmarks.students banking-3000 DATA --out DIR [--seed 1] [-- MORE FLAGS OF train]

DATA has the folders banking77 (train.csv and test.csv), nlupp (banking-train.jsonl and banking-test.jsonl)
and chat-addressing (train.jsonl and test.jsonl). The seed draws the rows too. DIR keeps the rows and the run.
"""

import argparse
import csv
import json
import os
import random
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

JOBS = (
    "banking-3000",
    "banking-all",
    "banking-10",
    "banking-10-unlabelled",
    "banking-10-folds",
    "nlupp",
    "chat",
)


def write_rows(path: Path, rows: list[dict[str, str]], columns: list[str]) -> str:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, columns, extrasaction="ignore")
        writer.writeheader()
        writer.writerows(rows)
    return str(path)


def flags(job: str, data: Path, out: Path, seed: int) -> tuple[list[str], list[str]]:
    """The flags of `train` and of `eval`."""
    if job == "nlupp":
        train, test = (str(data / f"nlupp/banking-{side}.jsonl") for side in ("train", "test"))
        return ["--data", train], ["--data", test]
    if job == "chat":
        train, test = (str(data / f"chat-addressing/{side}.jsonl") for side in ("train", "test"))
        return ["--task", "should-respond", "--data", train], ["--data", test]
    with (data / "banking77/train.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    random.Random(seed).shuffle(rows)
    chosen, others, counts = [], [], Counter[str]()
    for row in rows:
        counts[row["category"]] += 1
        (chosen if counts[row["category"]] <= 10 else others).append(row)
    chosen = {"banking-3000": rows[:3000], "banking-all": rows}.get(job, chosen)
    given = ["--data", write_rows(out / "train.csv", chosen, ["text", "category"])]
    if job.endswith("unlabelled"):
        given += ["--unlabelled", write_rows(out / "unlabelled.csv", others, ["text"])]
    return given, [] if job.endswith("folds") else ["--data", str(data / "banking77/test.csv")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("job", choices=JOBS)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--seed", type=int, default=0)
    asked, more = parser.parse_known_args()
    asked.out.mkdir(parents=True)
    training, testing = flags(asked.job, asked.data, asked.out, asked.seed)
    run, more = str(asked.out / "run"), [word for word in more if word != "--"]
    for command in (
        ["train", *training, "--seed", str(asked.seed), "--out", run, *more],
        ["eval", "--adapter", run, *testing],
    ):
        started, used = time.perf_counter(), sum(os.times()[2:4])
        printed = subprocess.check_output([sys.executable, "-m", "tunewright", *command, "--json"])
        seconds, used = time.perf_counter() - started, sum(os.times()[2:4]) - used
        result = json.loads(printed)
        print(f"{command[0]}: {seconds:.0f} s, {used:.0f} CPU s. {result.get('student', '')}", flush=True)
    for entry in [*result["models"], *result["baselines"]]:
        print(f"{entry['name']:>16}  {result['metric']} {entry['metrics'][result['metric']]:.4f}")
    print(
        {each["baseline"]: each["verdict"] for each in result["baseline_comparisons"]}, result["conclusion"]
    )


if __name__ == "__main__":
    main()
