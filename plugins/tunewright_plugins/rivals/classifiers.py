"""The rivals `tfidf` and `embeddings`: linear classifiers over the features of a prompt."""

import asyncio
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tunewright import Context, Example, InputError, Options
from tunewright.adapters.models import default_encoder
from tunewright.base.terminal import progress_bar
from tunewright.chat.batcher import SETTLE
from tunewright.chat.model import ChatRequest, Completion
from tunewright.dataset import Shape
from tunewright.evaluate import TextClassifier, TrainingData, prompt_text

Features = Callable[[Sequence[str]], Any]
Predict = Callable[[Any], Sequence[Any]]  # the value for each row of features
SVM_STRENGTHS = (1.0, 0.25, 4.0)
LOGISTIC_STRENGTHS = (30.0, 3.0, 300.0)  # vectors of length 1 need little regularisation
VECTOR_STRENGTHS = (4.0, 1.0, 16.0)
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
                    weights.append(csr_array(_largest(row, kept)[None]))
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


@dataclass
class ShapedModel(TextClassifier):
    """Predicts a value, which the shape writes as a reply."""

    shape: Shape
    value: Callable[[str], Any]

    def predict(self, text: str) -> str:
        return self.shape.write(self.value(text))


def tfidf_features(texts: Sequence[str]) -> tuple[Features, Any]:
    """The function that gives a text's word and character n-grams, and those of these texts."""
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.pipeline import make_union

    words = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True, token_pattern=r"\w+|[^\w\s]")
    characters = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True)
    union = make_union(words, characters)
    return union.transform, union.fit_transform(texts)


class Tfidf:
    def __init__(self, options: Options, context: Context) -> None:
        pass

    def fit(self, training: TrainingData) -> TextClassifier | None:
        if (shape := training.shape) and shape.predicts in ("labels", "score"):
            training.require_rows()
            texts = _columns(training.examples)[0]
            return _fit_values(shape, training, *tfidf_features(texts), SVM_STRENGTHS) if texts else None
        if not _can_classify(training):
            return None
        texts, replies = _columns(training.examples)
        features, inputs = tfidf_features(texts)
        with warnings.catch_warnings(action="ignore"):  # about convergence and labels with few rows
            svm = _tuned(SparseSvm, SVM_STRENGTHS, inputs, features, training)
            doubted = _doubted(svm.strength, inputs, replies)
        return LinearClassifier(features, svm, [(training.examples[at][0], to) for at, to in doubted])


def _fit_values(
    shape: Shape, training: TrainingData, features: Features, inputs: Any, strengths: Sequence[float]
) -> ShapedModel:
    """A model of label sets or of scores, with that value of C which does best on the validation rows."""
    replies = _columns(training.examples)[1]
    values, fit = list(map(shape.value, replies)), _fit_labels if shape.predicts == "labels" else _fit_score
    with warnings.catch_warnings(action="ignore"):
        models = (fit(strength, inputs, values) for strength in strengths)
        if len(training.validation) < FEWEST_VALIDATION_ROWS:
            best = next(models)
        else:
            texts, expected = _columns(training.validation)
            held_out = features(texts)

            def reward(model: Predict) -> float:
                said = map(shape.write, model(held_out))
                return sum(score.value or 0 for score in map(shape.grade_text, said, expected))

            best = max(models, key=reward)
    return ShapedModel(shape, lambda text: best(features([text]))[0])


def _fit_labels(strength: float, inputs: Any, sets: Sequence[Any]) -> Predict:
    """One SVM for each label, for which its few rows weigh as much as all the others."""
    from scipy.sparse import csr_array, vstack
    from sklearn.svm import LinearSVC

    labels, weights, biases = np.array(sorted({label for each in sets for label in each})), [], []
    with progress_bar(f"SVMs with C={strength:g} on {len(sets):,} rows", len(labels)) as advance:
        for label in labels:
            row, bias, marks = np.zeros(inputs.shape[1]), 1.0, [label in each for each in sets]
            if not all(marks):
                svm = LinearSVC(C=strength, class_weight="balanced", random_state=0).fit(inputs, marks)
                row, bias = svm.coef_[0], svm.intercept_[0]
            weights.append(csr_array(_largest(row.astype(np.float32), MOST_WEIGHTS // len(labels))[None]))
            biases.append(bias)
            advance()
    matrix = vstack(weights).T.tocsr()
    return lambda rows: [
        labels[margins > 0].tolist() for margins in (csr_array(rows) @ matrix).toarray() + biases
    ]


def _fit_score(strength: float, inputs: Any, scores: Sequence[Any]) -> Predict:
    from sklearn.linear_model import Ridge

    model: Predict = Ridge(alpha=1 / strength, random_state=0).fit(inputs, scores).predict
    return model


def _largest(row: Any, kept: int) -> Any:
    if kept < len(row):
        row[np.abs(row) <= np.sort(np.abs(row))[-kept - 1]] = 0
    return row


class EmbeddingsOptions(Options):
    model: str | None = None
    """The sentence encoder: a Hub id or a folder. By default all-MiniLM-L6-v2, or a multilingual one."""


class Embeddings:
    def __init__(self, options: EmbeddingsOptions, context: Context) -> None:
        self.model = options.model and context.settings.locate(options.model)

    def fit(self, training: TrainingData) -> "Embedded | None":
        shape = training.shape if training.shape and training.shape.predicts in ("labels", "score") else None
        if not ((self.model or default_encoder()) and (shape or _can_classify(training))):
            return None
        training.require_rows()
        from sklearn.linear_model import LogisticRegression

        if not (texts := _columns(training.examples)[0]):
            return None
        rival = Embedded(self._load(texts))
        inputs = rival.vectors(texts)
        if shape:
            rival.classifier = _fit_values(shape, training, rival.vectors, inputs, VECTOR_STRENGTHS)
            return rival
        with warnings.catch_warnings(action="ignore"):
            make = lambda strength: LogisticRegression(C=strength, max_iter=1000)  # noqa: E731
            model = _tuned(make, LOGISTIC_STRENGTHS, inputs, rival.vectors, training)
        rival.classifier = LinearClassifier(rival.vectors, model)
        return rival

    def _load(self, texts: Sequence[str]) -> Any:
        from sentence_transformers import SentenceTransformer
        from transformers.utils import logging

        logging.disable_progress_bar()
        try:
            return SentenceTransformer(self.model or default_encoder(texts))
        except (OSError, ValueError, InputError) as error:
            raise InputError(
                "It is usually the strongest rival, and its sentence encoder could not be loaded. Check your "
                "connection, name a folder with -o rival.embeddings.model=FOLDER"
            ) from error


class Embedded(TextClassifier):
    """A classifier over sentence vectors. The prompts of concurrent requests are encoded in one batch."""

    classifier: TextClassifier

    def __init__(self, encoder: Any) -> None:
        self.encoder = encoder
        self._vectors: dict[str, Any] = {}
        self._waiting: list[str] = []

    def vectors(self, texts: Sequence[str]) -> Any:
        new, self._waiting = list(dict.fromkeys([*texts, *self._waiting])), []
        if new := [text for text in new if text not in self._vectors]:
            found = self.encoder.encode(new, normalize_embeddings=True, show_progress_bar=False)
            self._vectors.update(zip(new, found, strict=True))
        return np.stack([self._vectors[text] for text in texts])

    def predict(self, text: str) -> str:
        return self.classifier.predict(text)

    async def complete(self, request: ChatRequest) -> Completion:
        self._waiting.append(prompt_text(request.messages))
        for _ in range(SETTLE):
            await asyncio.sleep(0)
        return await super().complete(request)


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
