"""How often a claim is false on data with no signal, through the real grouping, split, verdict and threshold.

Each source of rows (a text, a chat, a customer) has a random label, and its rows share one outcome. The model
remembers the sources that it was trained on, so any relative that crosses the split is a free right answer.
"""

import random
from collections import defaultdict
from functools import cache

import pytest

from tunewright import Episode, Example, RunError, Score, Settings, Task, file_splits
from tunewright.base.related import group_rows
from tunewright.evaluate import certify, check_requirement
from tunewright.evaluate.results import summarize_evaluation

pytestmark = pytest.mark.slow
TRIALS, DATA_SETS = 200, 10
MOST_FALSE = 0.05 + 2 * (0.05 * 0.95 / TRIALS) ** 0.5  # with two standard errors of the simulation
MARGIN, BOUND = 0.05, 0.1
ENDINGS = ["", ".", "!", "?", "...", "!!", "?!", " ."]


def said(*texts):
    return [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(texts)]


def independent(source, draw):
    return [(said(f"text {source}"), {})]


def repeated(source, draw):
    return [(said(f"text {source}{ending}"), {}) for ending in draw.choices(ENDINGS, k=draw.randint(1, 8))]


def turns(source, draw):
    texts = [f"turn {turn} of chat {source}" for turn in range(2 * draw.randint(2, 6))]
    return [(said(*texts[:length]), {}) for length in range(1, len(texts), 2)]


def shared_id(source, draw, sizes=(2, 8)):
    return [(said(f"note {n} {source}"), {"customer_id": f"c{source}"}) for n in range(draw.randint(*sizes))]


def large_groups(source, draw):
    return shared_id(source, draw, (20, 80))


FORMS = {independent: 400, repeated: 200, turns: 200, shared_id: 200, large_groups: 12}  # and their sources


class Accuracy(Task):
    metric = "accuracy"

    def examples(self, split):
        return []


@cache
def held_out(form, seed):
    """The test rows of a fresh file, and the sources that have a row in training."""
    draw, rows = random.Random(seed), []
    for source in draw.sample(range(10**6), FORMS[form]):
        label = draw.choice("ab")
        for messages, ids in form(source, draw):
            rows.append(Example(str(len(rows)), messages, label, {"source": source}, group_ids=ids))
    splits = file_splits(Settings(data=__file__), lambda _: rows, lambda row: row.target, test_share=0.4)
    return splits["test"], {row.row["source"] for row in splits["train"]}


def trials(form):
    """For each trial, the test rows, whether each was given away, and a source of luck for each."""
    for trial in range(TRIALS):
        rows, remembered = held_out(form, trial % DATA_SETS)
        draw = random.Random(f"{form.__name__} {trial}")

        def luck(rows=rows, draw=draw):
            by_source = defaultdict(draw.random)
            return [by_source[row.row["source"]] for row in rows]

        yield rows, [row.row["source"] in remembered for row in rows], luck


def compared(rows, rival, tuned):
    played = {
        name: [
            Episode(row, [], score=Score(ok, {"accuracy": ok})) for row, ok in zip(rows, right, strict=True)
        ]
        for name, right in {"base": rival, "tuned": tuned}.items()
    }
    return summarize_evaluation("job", Accuracy(), played)


def passes(result, require):
    try:
        check_requirement(result, require, MARGIN)
    except RunError:
        return False
    return True


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr("tunewright.evaluate.statistics.PERMUTATIONS", 303)  # valid at any count


@pytest.mark.parametrize("form", FORMS)
def test_guessing_is_rarely_better(form):
    false = 0
    for rows, known, luck in trials(form):
        tuned = [seen or draw < 0.5 for seen, draw in zip(known, luck(), strict=True)]
        false += compared(rows, [draw < 0.5 for draw in luck()], tuned)["conclusion"]["verdict"] == "better"
    assert false / TRIALS <= MOST_FALSE


@pytest.mark.parametrize("alike", [True, False])
@pytest.mark.parametrize("form", FORMS)
def test_a_model_that_is_behind_by_more_than_the_margin_rarely_passes_not_worse(form, alike):
    """The two models err on the same sources where they can, or each on its own."""
    false = 0
    for rows, known, luck in trials(form):
        theirs = luck()
        ours = theirs if alike else luck()
        tuned = [seen or draw < 0.95 - 1.02 * MARGIN for seen, draw in zip(known, ours, strict=True)]
        false += passes(compared(rows, [draw < 0.95 for draw in theirs], tuned), "not-worse")
    assert false / TRIALS <= MOST_FALSE


@pytest.mark.parametrize("form", FORMS)
def test_a_bound_that_does_not_hold_is_rarely_certified(form):
    """On new sources the error is just above the bound at every confidence, so any certificate is false."""
    false = 0
    for rows, known, luck in trials(form):
        confidences = [1.0 if seen else draw for seen, draw in zip(known, luck(), strict=True)]
        right = [seen or draw > 1.02 * BOUND for seen, draw in zip(known, luck(), strict=True)]
        false += certify(confidences, right, BOUND, group_rows(rows)) is not None
    assert false / TRIALS <= MOST_FALSE


def test_ten_points_on_five_hundred_rows_are_found():
    draw, rows = random.Random(0), [Example(str(n), said(f"text {n}")) for n in range(500)]

    def right(accuracy):
        return [draw.random() < accuracy for _ in rows]

    found = [passes(compared(rows, right(0.7), right(0.8)), "better") for _ in range(100)]
    assert sum(found) >= 80
