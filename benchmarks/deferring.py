"""How much an adapter, `tfidf` and `embeddings` can answer under a bound on the error.

Run it with `python -m benchmarks.deferring RUN TEST.csv`. Each gets its threshold from one half of the test
file, by the rule that `calibrate` uses, and is measured on the other half. `--out-of-scope` adds rows that no
label fits, half to each side.
"""

import csv
import random
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np

from tunewright import Context, InputError, Job, Options, Settings, load, load_adapter, paired_test
from tunewright.chat.encoder import prompt_text
from tunewright.evaluate import TrainingData, certify
from tunewright.tuned.settings import trained_settings
from tunewright_plugins.rivals.classifiers import Embeddings, EmbeddingsOptions, Tfidf

Rows = Sequence[Mapping[str, str]]
IN_SCOPE_SHARE = 0.85


def halves(path: Path) -> tuple[Rows, Rows]:
    with path.open(encoding="utf-8", newline="") as file:
        rows = [{"text": text.strip(), "label": label} for text, label in list(csv.reader(file))[1:]]
    rows = random.Random(0).sample(rows, len(rows))
    return rows[::2], rows[1::2]


class Answers(NamedTuple):
    confidence: np.ndarray
    right: np.ndarray


def adapter_answers(run: str, rows: Rows) -> dict[str, Answers]:
    """A release of an encoder has no vectors, so its confidence is the probability alone."""
    with load(run) as adapter:
        answers = adapter.predict([row["text"] for row in rows])
    right = np.array([answer.text == row["label"] for answer, row in zip(answers, rows, strict=True)])
    return {
        "adapter, by its probability": Answers(
            np.array([max(a.probabilities.values()) for a in answers]), right
        ),
        "adapter": Answers(np.array([answer.confidence for answer in answers]), right),
    }


def rival_answers(run: str, rows: Rows) -> dict[str, Answers]:
    """Each rival with both of its usual confidences."""
    adapter = load_adapter(run)
    with Context(Settings(**trained_settings(run, {}))) as context:
        job = Job(context)
        taught = [(each, each.target) for each in job.examples("train") if adapter.has_seen(each)]
        validation = []
        with suppress(InputError):  # a run on all rows has none
            validation = [(each, each.target) for each in job.examples("validation")]
        training = TrainingData(taught, validation, [label for _, label in taught])
        svm = Tfidf(Options(), context).fit(training)
        embedded = Embeddings(EmbeddingsOptions(), context).fit(training)
    texts, labels = [row["text"] for row in rows], [row["label"] for row in rows]
    scores = svm.model.decision_function(svm.features(texts))
    right = svm.model.classes_[scores.argmax(1)] == labels
    second, first = np.sort(scores)[:, -2:].T
    vectors, regression = embedded.vectors(texts), embedded.classifier.model
    nearest = (vectors @ embedded.vectors([prompt_text(each.messages) for each, _ in taught]).T).max(1)
    regression_right = regression.predict(vectors) == labels
    return {
        "tfidf, by its score": Answers(first, right),
        "tfidf, by its lead": Answers(first - second, right),
        "embeddings, by the nearest row": Answers(nearest, regression_right),
        "embeddings, by its probability": Answers(regression.predict_proba(vectors).max(1), regression_right),
    }


def calibration_error(answers: Answers, bins: int = 10) -> float:
    """The mean gap between probability and accuracy, in bins of equal size."""
    gaps = (answers.confidence - answers.right)[answers.confidence.argsort()]
    return float(np.mean([abs(part.mean()) for part in np.array_split(gaps, bins)]))


def outcome(answers: Answers, threshold: float, measured: np.ndarray, in_scope: np.ndarray) -> str:
    accepted = answers.confidence >= threshold
    errors = (measured & accepted & ~answers.right).sum()
    said = f"accepts {accepted[measured & in_scope].mean():.1%} in scope"
    said += f", with {errors} errors in {(measured & accepted).sum()} answers"
    return (
        said
        if in_scope.all()
        else f"{said}, and defers {1 - accepted[measured & ~in_scope].mean():.1%} outside"
    )


@click.command(help=__doc__)
@click.argument("run")
@click.argument("test", type=click.Path(exists=True, path_type=Path))
@click.option("--out-of-scope", type=click.Path(exists=True, path_type=Path))
@click.option("--max-error", default=0.05, show_default=True)
def main(run: str, test: Path, out_of_scope: Path | None, max_error: float) -> None:
    parts = [*halves(test), *(halves(out_of_scope) if out_of_scope else ())]
    rows, part = [row for each in parts for row in each], np.repeat(range(len(parts)), [*map(len, parts)])
    measured, in_scope = part % 2 == 1, part < 2
    contenders = rival_answers(run, rows) | adapter_answers(run, rows)
    for name, answers in contenders.items():
        click.echo(f"{name}: {answers.right[in_scope].mean():.1%} right of {in_scope.sum()} rows in scope")
        if name.endswith("probability"):
            gap = calibration_error(Answers(answers.confidence[in_scope], answers.right[in_scope]))
            click.echo(f"  expected calibration error: {gap:.1%}")
        cut = certify(answers.confidence[~measured].tolist(), answers.right[~measured].tolist(), max_error)
        said = outcome(answers, cut.threshold, measured, in_scope) if cut else "cannot be shown"
        click.echo(f"  an error under {max_error:.0%}: {said}")
        if out_of_scope:
            cut = certify(
                answers.confidence[part == 0].tolist(), answers.right[part == 0].tolist(), max_error
            )
            said = outcome(answers, cut.threshold, measured, in_scope) if cut else "cannot be shown"
            click.echo(f"  the same, certified on rows in scope alone: {said}")
            threshold = np.quantile(answers.confidence[~measured & in_scope], 1 - IN_SCOPE_SHARE)
            click.echo(f"  set for {IN_SCOPE_SHARE:.0%}: {outcome(answers, threshold, measured, in_scope)}")
    for rival in ("tfidf, by its lead", "embeddings, by its probability"):
        pair = (contenders[name].right[in_scope].tolist() for name in (rival, "adapter"))
        click.echo(f"The adapter against {rival.partition(',')[0]}: {paired_test(*pair)}")


if __name__ == "__main__":
    main()
