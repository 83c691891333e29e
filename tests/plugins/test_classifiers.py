import random
import tracemalloc

import numpy as np
import pytest
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.svm import LinearSVC

from tunewright import Example, InputError
from tunewright.evaluate import TrainingData
from tunewright_plugins.rivals import classifiers
from tunewright_plugins.rivals.classifiers import SparseSvm, Tfidf
from tunewright_tasks.dataset.shapes.label import Label


def rows(labels, count, seed=0):
    draw = random.Random(seed)
    texts = [
        f"topic{n % labels} " + " ".join(f"w{draw.randrange(3000)}" for _ in range(8)) for n in range(count)
    ]
    return texts, np.array([f"label {n % labels}" for n in range(count)])


@pytest.mark.parametrize(("labels", "blocks"), [(2, 1), (3, 1), (3, 2), (7, 3)])
def test_fitting_in_blocks_gives_the_answers_of_one_fit(labels, blocks, monkeypatch):
    texts, replies = rows(labels, 140)
    inputs = TfidfVectorizer().fit_transform(texts)
    monkeypatch.setattr(classifiers, "MOST_WEIGHTS", inputs.shape[1] * -(-labels // blocks))
    ours, reference = SparseSvm(1.0).fit(inputs, replies), LinearSVC(random_state=0).fit(inputs, replies)
    assert list(ours.predict(inputs)) == list(reference.predict(inputs))
    if blocks == 1:
        scores = ours.decision_function(inputs)
        np.testing.assert_allclose(
            scores[:, 1] if labels == 2 else scores, reference.decision_function(inputs), atol=1e-5
        )


def test_memory_does_not_grow_with_labels_times_features(monkeypatch):
    monkeypatch.setattr(classifiers, "MOST_WEIGHTS", 100_000)
    texts, replies = rows(200, 600)
    pairs = [
        (Example(t, [{"role": "user", "content": t}]), str(r)) for t, r in zip(texts, replies, strict=True)
    ]
    Tfidf(None, None).fit(TrainingData(pairs[:4], labels=list(replies)))  # so that imports are not counted
    tracemalloc.start()
    model = Tfidf(None, None).fit(TrainingData(pairs, labels=list(replies)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.6 * 8 * 200 * model.model.weights.shape[0]
    assert model.model.strength == 1 and model.predict("topic17 w1") == "label 17"


def test_without_validation_rows_a_strength_is_chosen_on_folds():
    def fit(strength, inputs, replies):
        return strength, len(replies)

    training = TrainingData([(Example(str(n)), "ab"[n % 2]) for n in range(30)])
    best = classifiers._tuned(
        fit, lambda model, *_: -abs(model[0] - 3), (1, 3, 9), np.eye(30), None, training
    )
    assert best == ((3, 30), 0)


def test_a_rival_without_its_rows_fails_also_where_the_test_labels_do_not_repeat():
    training = TrainingData(shape=Label(None, None), missing="The file has moved.")
    with pytest.raises(InputError, match="has moved"):
        Tfidf(None, None).fit(training)
