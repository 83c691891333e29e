"""The rivals `tfidf` and `embeddings`: linear classifiers over the features of a prompt."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from tunewright import Context, Example, Options
from tunewright.evaluate import TextClassifier, TrainingData, prompt_text

Features = Callable[[Sequence[str]], Any]
FEWEST_VALIDATION_ROWS = 50

STRENGTHS = (1.0, 0.25, 4.0)
FOLDS = 3
SURE_MARGIN = 1.0  # the SVM's own margin: the other label is as far ahead as a right one should be
MOST_SUSPECTS = 50

STRENGTHS = (30.0, 3.0, 300.0)  # vectors of length 1 need little regularisation


class LinearClassifier(TextClassifier):
    def __init__(
        self,
        training: TrainingData,
        features: Features,
        make: Callable[[float], Any],
        strengths: Sequence[float],
    ) -> None:
        """`make` takes one of `strengths`, the values of C to try. Of equals, the first is kept."""
        self.features = features
        self.inputs, self.replies = (
            features(texts_of(training.examples)),
            [reply for _, reply in training.examples],
        )
        tuned = len(training.validation) >= FEWEST_VALIDATION_ROWS
        with warnings.catch_warnings(action="ignore"):  # about convergence and labels with few rows
            models = [
                make(strength).fit(self.inputs, self.replies)
                for strength in strengths[: None if tuned else 1]
            ]
        if tuned:
            inputs, replies = (
                features(texts_of(training.validation)),
                [reply for _, reply in training.validation],
            )
            models.sort(key=lambda model: -model.score(inputs, replies))
        self.model = models[0]
        self.suspects: list[tuple[Example, str]] = []

    def predict(self, text: str) -> str:
        return str(self.model.predict(self.features([text]))[0])


def texts_of(pairs: Sequence[tuple[Example, str]]) -> list[str]:
    return [prompt_text(example.messages) for example, _ in pairs]


def can_classify(training: TrainingData) -> bool:
    """Whether the job is to pick a label, and the rows show at least two."""
    if training.labels:
        training.require_rows()
    return bool(training.labels) and len({reply for _, reply in training.examples}) > 1


class Tfidf:
    def __init__(self, options: Options, context: Context) -> None:
        pass

    def fit(self, training: TrainingData) -> LinearClassifier | None:
        if not can_classify(training):
            return None
        from sklearn.feature_extraction.text import TfidfVectorizer
        from sklearn.pipeline import make_union
        from sklearn.svm import LinearSVC

        words = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True, token_pattern=r"\w+|[^\w\s]")
        characters = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True)
        features = make_union(words, characters).fit(texts_of(training.examples)).transform
        classifier = LinearClassifier(training, features, lambda c: LinearSVC(C=c, random_state=0), STRENGTHS)
        classifier.suspects = [(training.examples[row][0], reply) for row, reply in _doubted(classifier)]
        return classifier


def _doubted(classifier: LinearClassifier) -> list[tuple[int, str]]:
    """The rows for which a model that has not seen them clearly prefers another label, and that label."""
    from sklearn.base import clone

    replies = np.array(classifier.replies)
    folds = np.argsort(np.argsort(replies, kind="stable")) % FOLDS  # each label is spread over the folds
    found = []
    for fold in range(FOLDS):
        held, rest = np.flatnonzero(folds == fold), np.flatnonzero(folds != fold)
        if not len(held) or len(set(replies[rest])) < 2:
            continue
        with warnings.catch_warnings(action="ignore"):
            model = clone(classifier.model).fit(classifier.inputs[rest], replies[rest])
        scores, labels = model.decision_function(classifier.inputs[held]), model.classes_.tolist()
        scores = np.stack([-scores, scores], 1) if scores.ndim == 1 else scores
        for row, each in zip(held.tolist(), scores, strict=True):
            if (
                replies[row] in labels
                and (lead := each.max() - each[labels.index(replies[row])]) > SURE_MARGIN
            ):
                found.append((lead, row, labels[each.argmax()]))
    return [(row, label) for _, row, label in sorted(found, reverse=True)[:MOST_SUSPECTS]]


class EmbeddingsOptions(Options):
    model: str = "sentence-transformers/all-MiniLM-L6-v2"
    """The sentence encoder: a Hub id or a folder."""


class Embeddings:
    def __init__(self, options: EmbeddingsOptions, context: Context) -> None:
        self.model = context.settings.locate(options.model)

    def fit(self, training: TrainingData) -> LinearClassifier | None:
        if not can_classify(training):
            return None
        from sentence_transformers import SentenceTransformer
        from sklearn.linear_model import LogisticRegression

        features = partial(
            SentenceTransformer(self.model).encode, normalize_embeddings=True, show_progress_bar=False
        )
        return LinearClassifier(
            training, features, lambda c: LogisticRegression(C=c, max_iter=1000), STRENGTHS
        )
