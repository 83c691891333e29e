"""How often the intervals of cross-validation hold the truth, with and without the allowance for folds.

    python -m benchmarks.folds DATA/banking77/train.csv [--trials 400]

Each trial draws ten rows for each of some labels. The truth is how a model that learned all of them does on
the labels' other rows. Quick models on frozen vectors stand in for the student and its rival: ridge
regression, and the nearest mean. For a true tie, two nearest means each see a random half of the features.
"""

import argparse
import csv
from collections import Counter
from typing import Any

import numpy as np

from tunewright import Context, Settings
from tunewright.adapters.models import ENGLISH_ENCODER
from tunewright.evaluate.folds import FOLDS, stretched
from tunewright.evaluate.statistics import mean_interval, paired_test

ROWS = 10


def ridge(vectors: Any, labels: Any, asked: Any) -> Any:
    gram = vectors.T @ vectors + 0.3 * np.eye(vectors.shape[1], dtype=np.float32)
    return (asked @ np.linalg.solve(gram, vectors.T @ np.eye(labels.max() + 1, dtype="f")[labels])).argmax(1)


def nearest_mean(vectors: Any, labels: Any, asked: Any) -> Any:
    means = vectors.T @ np.eye(labels.max() + 1, dtype="f")[labels]
    return (asked @ (means / np.linalg.norm(means, axis=0))).argmax(1)


def trial(vectors: Any, labels: Any, count: int, random: np.random.Generator) -> dict[str, bool]:
    chosen = random.choice(labels.max() + 1, count, replace=False)
    places = [random.permutation(np.flatnonzero(labels == label)) for label in chosen]
    known = vectors[np.concatenate([each[:ROWS] for each in places])]
    others = vectors[np.concatenate([each[ROWS:] for each in places])]
    sizes = np.array([len(each) - ROWS for each in places])
    taught, due = np.repeat(range(count), ROWS), np.repeat(range(count), sizes)
    folds = np.arange(len(taught)) % FOLDS

    def play(model: Any, features: Any = slice(None)) -> tuple[list[float], float]:
        """Which rows it gets right in cross-validation, and its true accuracy."""
        right, seen = np.zeros(len(taught)), known[:, features]
        for held in (folds == fold for fold in range(FOLDS)):
            right[held] = model(seen[~held], taught[~held], seen[held]) == taught[held]
        truth = np.average(model(seen, taught, others[:, features]) == due, weights=1 / sizes[due])
        return right.tolist(), float(truth)

    (ours, truth), (theirs, their_truth) = play(ridge), play(nearest_mean)
    halves = [play(nearest_mean, half)[0] for half in np.split(random.permutation(vectors.shape[1]), 2)]
    gain, tie = paired_test(theirs, ours), paired_test(*halves)
    cases: dict[str, Any] = {
        "accuracy": (np.mean(ours), mean_interval(ours), truth),
        "gain": (gain.delta, gain.ci95, truth - their_truth),
        "tie": (tie.delta, tie.ci95, 0),
    }
    return {
        f"{name}{note}": low <= value <= high
        for name, (estimate, plain, value) in cases.items()
        for note, (low, high) in (("", stretched(estimate, plain)), (" (plain)", plain))
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file", type=argparse.FileType(encoding="utf-8"))
    parser.add_argument("--trials", type=int, default=400)
    asked = parser.parse_args()
    rows = list(csv.DictReader(asked.file))
    with Context(Settings(model=ENGLISH_ENCODER, backend="torch")) as context:
        vectors = context.load_model().vectors([row["text"] for row in rows])  # type: ignore[attr-defined]
    report(vectors, np.unique([row["category"] for row in rows], return_inverse=True)[1], asked.trials)


def report(vectors: Any, labels: Any, trials: int) -> None:
    random = np.random.default_rng(0)
    for count in (5, 20, labels.max() + 1):
        held = Counter[str]()
        for _ in range(trials):
            held.update({name: int(holds) for name, holds in trial(vectors, labels, count, random).items()})
        print(f"{count} labels:", ", ".join(f"{name} {times / trials:.1%}" for name, times in held.items()))


if __name__ == "__main__":
    main()
