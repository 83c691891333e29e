"""Rows for the job that the fixture `label_run` has learned."""

import csv
import json
from dataclasses import replace

from tunewright import load_adapter, save_adapter
from tunewright.records.adapter import Calibration
from tunewright.tuned.calibration import calibration_fingerprint

LABELS = ("first", "second")


def label_rows(numbers):
    return [{"text": f"{n} {'ab'[n % 2]}", "label": LABELS[n % 2]} for n in numbers]


def write_csv(path, rows):
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def read_jsonl(text):
    return [json.loads(line) for line in text.splitlines()]


def with_threshold(run, folder, threshold, teacher=None, **record):
    """A copy of the run's adapter that has this threshold."""
    adapter = load_adapter(run)
    adapter = replace(adapter, record=adapter.record.model_copy(update=record))
    made = {"threshold": threshold, "max_error": 0.05, "coverage": 0.8, "error": 0.01, "rows": 500}
    made["curve"] = [(threshold, 0.8, 0.01)]
    made |= {"fingerprint": calibration_fingerprint(adapter), "backend": "torch", "precision": "float32"}
    adapter.record.calibration = Calibration(**made, teacher=teacher)
    save_adapter(adapter, folder)
    return folder
