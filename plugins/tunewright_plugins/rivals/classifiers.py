"""The rivals `tfidf` and `embeddings`: linear classifiers over the features of a prompt."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from tunewright import Context, Example, Options
from tunewright.base.terminal import progress_bar
from tunewright.evaluate import TextClassifier, TrainingData, prompt_text

Features = Callable[[Sequence[str]], Any]
SVM_STRENGTHS = (1.0, 0.25, 4.0)
LOGISTIC_STRENGTHS = (30.0, 3.0, 300.0)  # vectors of length 1 need little regularisation
FEWEST_VALIDATION_ROWS = 50
MOST_WEIGHTS = 12_000_000  # labels times features, in one fit and in the finished model
FOLDS = 3
SURE_MARGIN = 1.0  # the SVM's own margin: the other label is as far ahead as a right one should be
MOST_SUSPECTS = 50


class SparseSvm:
    """One linear SVM for each label against the rest, in bounded memory.

    With too many weights, the labels are fitted a block at a time, and each keeps only its largest weights.
    """

    def __init__(self, strength: float) -> None:
        self.strength = strength

    def fit(self, inputs: Any, replies: Any) -> "SparseSvm":
        from scipy.sparse import csr_array, vstack
        from sklearn.svm import LinearSVC

        self.classes_, codes = np.unique(replies, return_inverse=True)
        count = len(self.classes_)
        size, kept = max(2, MOST_WEIGHTS // inputs.shape[1]), MOST_WEIGHTS // count
        blocks = np.array_split(np.arange(count), -(-count // size))
        weights, biases = [], []
        tolerance = (
            1e-4 if len(blocks) == 1 else 0.1
        )  # liblinear's own default, which is several times quicker
        with progress_bar(f"tfidf with C={self.strength:g} on {len(codes):,} rows", len(blocks)) as advance:
            for block in blocks:
                merged = np.where(np.isin(codes, block), codes, count)  # the other labels are one, the last
                svm = LinearSVC(C=self.strength, tol=tolerance, random_state=0).fit(inputs, merged)
                signs = np.array([-1, 1]) if len(svm.classes_) == 2 else 1  # two labels share one SVM
                biases.append((svm.intercept_ * signs)[: len(block)])
                for row in (svm.coef_.T * signs).T[: len(block)].astype(np.float32, order="C"):
                    if kept < len(row):
                        row[np.abs(row) <= np.sort(np.abs(row))[-kept - 1]] = 0
                    weights.append(csr_array(row[None]))
                advance()
        self.weights, self.biases = vstack(weights).T.tocsr(), np.concatenate(biases)
        return self

    def decision_function(self, inputs: Any) -> Any:
        return (inputs.astype(np.float32) @ self.weights).toarray() + self.biases

    def predict(self, inputs: Any) -> Any:
        return self.classes_[self.decision_function(inputs).argmax(1)]


@dataclass
class LinearClassifier(TextClassifier):
    features: Features
    model: Any
    suspects: Sequence[tuple[Example, str]] = ()

    def predict(self, text: str) -> str:
        return str(self.model.predict(self.features([text]))[0])


class Tfidf:
    def __init__(self, options: Options, context: Context) -> None:
        pass

    def fit(self, training: TrainingData) -> LinearClassifier | None:
        if not _can_classify(training):
            return None
        from sklearn.feature_extraction.text import TfidfVectorizer
        from sklearn.pipeline import make_union

        words = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True, token_pattern=r"\w+|[^\w\s]")
        characters = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True)
        union, (texts, replies) = make_union(words, characters), _columns(training.examples)
        inputs = union.fit_transform(texts)
        with warnings.catch_warnings(action="ignore"):  # about convergence and labels with few rows
            svm = _tuned(SparseSvm, SVM_STRENGTHS, inputs, union.transform, training)
            doubted = _doubted(svm.strength, inputs, replies)
        return LinearClassifier(union.transform, svm, [(training.examples[at][0], to) for at, to in doubted])


class EmbeddingsOptions(Options):
    model: str = "sentence-transformers/all-MiniLM-L6-v2"
    """The sentence encoder: a Hub id or a folder."""


class Embeddings:
    def __init__(self, options: EmbeddingsOptions, context: Context) -> None:
        self.model = context.settings.locate(options.model)

    def fit(self, training: TrainingData) -> LinearClassifier | None:
        if not _can_classify(training):
            return None
        from sentence_transformers import SentenceTransformer
        from sklearn.linear_model import LogisticRegression

        encoder = SentenceTransformer(self.model)
        encode = partial(encoder.encode, normalize_embeddings=True, show_progress_bar=False)
        inputs = encode(_columns(training.examples)[0])
        with warnings.catch_warnings(action="ignore"):
            model = _tuned(
                lambda c: LogisticRegression(C=c, max_iter=1000), LOGISTIC_STRENGTHS, inputs, encode, training
            )
        return LinearClassifier(encode, model)


def _can_classify(training: TrainingData) -> bool:
    """Whether the job is to pick a label, and the rows show at least two."""
    if training.labels:
        training.require_rows()
    return bool(training.labels) and len({reply for _, reply in training.examples}) > 1


def _columns(pairs: Sequence[tuple[Example, str]]) -> tuple[list[str], Any]:
    return [prompt_text(example.messages) for example, _ in pairs], np.array([reply for _, reply in pairs])


def _tuned(
    make: Callable[[float], Any],
    strengths: Sequence[float],
    inputs: Any,
    encode: Features,
    data: TrainingData,
) -> Any:
    """The model of that value of C which does best on the validation rows. Of equals, the first."""
    replies = _columns(data.examples)[1]
    models = (make(strength).fit(inputs, replies) for strength in strengths)
    if len(data.validation) < FEWEST_VALIDATION_ROWS:
        return next(models)
    texts, expected = _columns(data.validation)
    held_out = encode(texts)
    return max(models, key=lambda model: (model.predict(held_out) == expected).sum())


def _doubted(strength: float, inputs: Any, replies: Any) -> list[tuple[int, str]]:
    """The rows for which a model that has not seen them clearly prefers another label, and that label."""
    folds = np.argsort(np.argsort(replies, kind="stable")) % FOLDS  # each label is spread over the folds
    found: list[tuple[float, int, str]] = []
    for fold in range(FOLDS):
        held, rest = np.flatnonzero(folds == fold), np.flatnonzero(folds != fold)
        if not len(held) or len(set(replies[rest])) < 2:
            continue
        svm = SparseSvm(strength).fit(inputs[rest], replies[rest])
        held = held[np.isin(replies[held], svm.classes_)]
        for rows in (
            np.array_split(held, 1 + len(held) * len(svm.classes_) // MOST_WEIGHTS) if len(held) else ()
        ):
            scores = svm.decision_function(inputs[rows])
            leads = scores.max(1) - scores[range(len(rows)), np.searchsorted(svm.classes_, replies[rows])]
            found += zip(leads.tolist(), rows.tolist(), svm.classes_[scores.argmax(1)].tolist(), strict=True)
    return [(row, label) for lead, row, label in sorted(found)[::-1][:MOST_SUSPECTS] if lead > SURE_MARGIN]
