"""`data check` on generated files of growing size: its time should grow in step, and its memory barely.

Run it with `python -m benchmarks.data_check [ROWS]...`.
"""

import csv
import json
import random
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks.measure import Result, alone
from tunewright import check_data

SIZES = (100_000, 1_000_000)
WORDS = [f"word{number}" for number in range(5000)]


def write_file(path: Path, rows: int, words: Sequence[str] = WORDS) -> None:
    """Labelled texts for a CSV, and chats otherwise. Every hundredth row repeats the one before."""
    draw = random.Random(0)
    with path.open("w", encoding="utf-8", newline="") as file:
        table = csv.writer(file)
        if path.suffix == ".csv":
            table.writerow(["text", "label"])
        for number in range(rows):
            if number % 100 != 99:
                question, answer = (" ".join(draw.choices(words, k=count)) for count in (15, 30))
                label = draw.choice(words[:77])
            if path.suffix == ".csv":
                table.writerow([question, label])
            else:
                messages = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
                file.write(json.dumps({"messages": messages}) + "\n")


def check(path: Path, rows: int) -> Result:
    started, cpu_started = time.perf_counter(), time.process_time()
    report = check_data(path)
    assert (report["usable"], report["duplicates"]) == (rows, rows // 100)
    return {"seconds": time.perf_counter() - started, "cpu_seconds": time.process_time() - cpu_started}


def main(sizes: Sequence[int] = SIZES) -> dict[str, Result]:
    results = {}
    for name in ("chats.jsonl", "labels.csv"):
        for rows in sizes:
            with tempfile.TemporaryDirectory() as scratch:
                write_file(path := Path(scratch) / name, rows)
                results[f"{name}, {rows:,} rows"] = result = alone(check, path, rows)
            print(
                f"{name}, {rows:,} rows: {result['seconds']:.1f} s, {result['peak_gb']:.2f} GB, "
                f"{1e6 * result['cpu_seconds'] / rows:.0f} µs of CPU a row",
                flush=True,
            )
    return results


if __name__ == "__main__":
    main([int(size) for size in sys.argv[1:]] or SIZES)
