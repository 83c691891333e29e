"""The rival `tfidf`: word and character n-grams with a linear SVM."""

import warnings

import numpy as np

from tunewright import Context, Options
from tunewright.evaluate import Lesson
from tunewright_plugins.rivals.linear import LinearClassifier, can_classify, texts_of

STRENGTHS = (1.0, 0.25, 4.0)
FOLDS = 3
SURE_MARGIN = 1.0  # the SVM's own margin: the other label is as far ahead as a right one should be
MOST_SUSPECTS = 50


class Tfidf:
    def __init__(self, options: Options, context: Context) -> None:
        pass

    def fit(self, lesson: Lesson) -> LinearClassifier | None:
        if not can_classify(lesson):
            return None
        from sklearn.feature_extraction.text import TfidfVectorizer
        from sklearn.pipeline import make_union
        from sklearn.svm import LinearSVC

        words = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True, token_pattern=r"\w+|[^\w\s]")
        characters = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True)
        features = make_union(words, characters).fit(texts_of(lesson.examples)).transform
        classifier = LinearClassifier(lesson, features, lambda c: LinearSVC(C=c, random_state=0), STRENGTHS)
        classifier.suspects = [(lesson.examples[row][0], reply) for row, reply in _doubted(classifier)]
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
