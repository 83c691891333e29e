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
FOLDS, MOST_FOLDED = 3, 2000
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
            return _fit_values(shape, training, *tfidf_features(texts), SVM_STRENGTHS)[0] if texts else None
        if not _can_classify(training):
            return None
        texts, replies = _columns(training.examples)
        features, inputs = tfidf_features(texts)
        svm, _ = _tuned(
            lambda c, *rows: SparseSvm(c).fit(*rows), _right, SVM_STRENGTHS, inputs, features, training
        )
        with warnings.catch_warnings(action="ignore"):
            doubted = _doubted(svm.strength, inputs, replies)
        return LinearClassifier(features, svm, [(training.examples[at][0], to) for at, to in doubted])


def _fit_values(
    shape: Shape, training: TrainingData, features: Features, inputs: Any, strengths: Sequence[float]
) -> tuple[ShapedModel, float]:
    """A model of label sets or of scores, and its reward on held-out rows."""
    fit = _fit_labels if shape.predicts == "labels" else _fit_score

    def fitted(strength: float, rows: Any, replies: Any) -> Predict:
        return fit(strength, rows, list(map(shape.value, replies)))

    def reward(model: Predict, rows: Any, replies: Any) -> float:
        return sum(
            score.value or 0 for score in map(shape.grade_text, map(shape.write, model(rows)), replies)
        )

    best, earned = _tuned(fitted, reward, strengths, inputs, features, training)
    return ShapedModel(shape, lambda text: best(features([text]))[0]), earned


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
        self.context = context

    def fit(self, training: TrainingData) -> "Embedded | None":
        shape = training.shape if training.shape and training.shape.predicts in ("labels", "score") else None
        if not ((self.model or default_encoder()) and (shape or _can_classify(training))):
            return None
        training.require_rows()
        if not (texts := _columns(training.examples)[0]):
            return None
        # The student's own encoder competes too, or a larger one would win without any training.
        own = [self.context.model_name()] if self.context.is_encoder() else []
        encoders = self._load(texts, own)
        return max((self._fit(Embedded(each), shape, training) for each in encoders), key=lambda r: r[1])[0]

    def _fit(
        self, rival: "Embedded", shape: Shape | None, training: TrainingData
    ) -> "tuple[Embedded, float]":
        from sklearn.linear_model import LogisticRegression

        def fitted(strength: float, rows: Any, replies: Any) -> Any:
            return LogisticRegression(C=strength, max_iter=1000).fit(rows, replies)

        inputs = rival.vectors(_columns(training.examples)[0])
        if shape:
            rival.classifier, score = _fit_values(shape, training, rival.vectors, inputs, VECTOR_STRENGTHS)
        else:
            model, score = _tuned(fitted, _right, LOGISTIC_STRENGTHS, inputs, rival.vectors, training)
            rival.classifier = LinearClassifier(rival.vectors, model)
        return rival, score

    def _load(self, texts: Sequence[str], others: Sequence[str]) -> list[Any]:
        from sentence_transformers import SentenceTransformer
        from transformers.utils import logging

        logging.disable_progress_bar()
        try:
            names = [self.model] if self.model else [default_encoder(texts), default_encoder(), *others]
            return list(map(SentenceTransformer, dict.fromkeys(names)))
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
            self._vectors.update(zip(new, self._encode(new), strict=True))
        return np.stack([self._vectors[text] for text in texts])

    def _encode(self, texts: list[str]) -> Any:
        """A long text is read whole, as the student reads it: its vector is the mean over its windows."""
        read = self.encoder.tokenizer(
            texts,
            truncation=True,
            max_length=self.encoder.max_seq_length,
            return_overflowing_tokens=True,
            return_offsets_mapping=True,
        )
        owners, spans = read["overflow_to_sample_mapping"], read["offset_mapping"]
        windows = [
            texts[owner][min((a for a, b in own if b), default=0) : max(b for _, b in own)]
            for owner, own in zip(owners, spans, strict=True)
        ]
        found = self.encoder.encode(windows, normalize_embeddings=True, show_progress_bar=False)
        sums = np.zeros((len(texts), found.shape[1]), found.dtype)
        np.add.at(sums, owners, found * np.array([[len(own)] for own in spans]))
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)

    def predict(self, text: str) -> str:
        return self.classifier.predict(text)

    async def complete(self, request: ChatRequest) -> Completion:
        self._waiting.append(prompt_text(request.messages))
        for _ in range(SETTLE):
            await asyncio.sleep(0)
        return await super().complete(request)


def _can_classify(training: TrainingData) -> bool:
    """Whether the job is to pick a label, and the rows show at least two."""
    if training.labels or (training.shape and training.shape.predicts == "label"):
        training.require_rows()
    return bool(training.labels) and len({reply for _, reply in training.examples}) > 1


def _columns(pairs: Sequence[tuple[Example, str]]) -> tuple[list[str], Any]:
    return [prompt_text(example.messages) for example, _ in pairs], np.array([reply for _, reply in pairs])


def _tuned(
    fit: Callable[[float, Any, Any], Any],
    score: Callable[[Any, Any, Any], float],
    strengths: Sequence[float],
    inputs: Any,
    encode: Features,
    data: TrainingData,
) -> tuple[Any, float]:
    """The model of that value of C which does best on held-out rows, and its score. Of equals, the first.

    With too few validation rows, each fold of the training rows is held out in turn, where that is cheap.
    """
    replies = _columns(data.examples)[1]
    with warnings.catch_warnings(action="ignore"):  # about convergence and labels with few rows
        if len(data.validation) >= FEWEST_VALIDATION_ROWS:
            texts, expected = _columns(data.validation)
            held_out, models = encode(texts), (fit(strength, inputs, replies) for strength in strengths)
            return max(((each, score(each, held_out, expected)) for each in models), key=lambda pair: pair[1])
        folds = _folds(replies) if isinstance(inputs, np.ndarray) and len(replies) <= MOST_FOLDED else []
        scores = [
            sum(
                score(fit(each, inputs[rest], replies[rest]), inputs[held], replies[held])
                for held, rest in folds
            )
            for each in strengths
        ]
        return fit(strengths[scores.index(max(scores))], inputs, replies), max(scores)


def _right(model: Any, inputs: Any, replies: Any) -> float:
    return float((model.predict(inputs) == replies).sum())


def _folds(replies: Any) -> list[tuple[Any, Any]]:
    """The places of each fold's rows, and of the others. Each reply is spread over the folds."""
    folds = np.argsort(np.argsort(replies, kind="stable")) % FOLDS
    pairs = ((np.flatnonzero(folds == fold), np.flatnonzero(folds != fold)) for fold in range(FOLDS))
    return [(held, rest) for held, rest in pairs if len(held) and len(set(replies[rest])) > 1]


def _doubted(strength: float, inputs: Any, replies: Any) -> list[tuple[int, str]]:
    """The rows for which a model that has not seen them clearly prefers another label, and that label."""
    found: list[tuple[float, int, str]] = []
    for held, rest in _folds(replies):
        svm = SparseSvm(strength).fit(inputs[rest], replies[rest])
        held = held[np.isin(replies[held], svm.classes_)]
        for rows in (
            np.array_split(held, 1 + len(held) * len(svm.classes_) // MOST_WEIGHTS) if len(held) else ()
        ):
            scores = svm.decision_function(inputs[rows])
            leads = scores.max(1) - scores[range(len(rows)), np.searchsorted(svm.classes_, replies[rows])]
            found += zip(leads.tolist(), rows.tolist(), svm.classes_[scores.argmax(1)].tolist(), strict=True)
    return [(row, label) for lead, row, label in sorted(found)[::-1][:MOST_SUSPECTS] if lead > SURE_MARGIN]
