import numpy as np
import pytest
from scipy.stats import binom

from tunewright.evaluate.threshold import certify, error_curve, rows_needed

# A row's confidence is uniform, and these give its chance of being wrong.
WORLDS = {
    "good": lambda c: 0.4 * (1 - c) ** 2,
    "just over the bound everywhere": lambda c: np.full_like(c, 0.0501),
    "creeping up to the bound": lambda c: 0.04 + 0.04 * (1 - c),
    "confidently wrong": lambda c: np.where(c > 0.9, 0.3, 0.025),
}


@pytest.mark.parametrize("rows", [70, 300, 2000])
@pytest.mark.parametrize("world", WORLDS)
def test_the_bound_fails_at_most_one_time_in_twenty(world, rows):
    random, chance, trials = np.random.default_rng(0), WORLDS[world], 300
    failures = 0
    for _ in range(trials):
        confidences = random.random(rows)
        if cut := certify(confidences, random.random(rows) >= chance(confidences), 0.05):
            failures += chance(np.linspace(cut.threshold, 1, 1000)).mean() > 0.05
    assert failures / trials <= 0.05


def test_it_accepts_nearly_as_many_rows_as_the_bound_allows():
    random = np.random.default_rng(0)
    confidences = random.random(5000)
    cut = certify(confidences, random.random(5000) >= WORLDS["good"](confidences), 0.05)
    assert 0.54 < cut.coverage < 0.62  # the error reaches 5% at 61%
    assert binom.cdf(round(cut.error * cut.coverage * 5000), round(cut.coverage * 5000), 0.05) <= 0.05


def test_the_fewest_rows_that_show_a_bound():
    assert (rows_needed(0.05), rows_needed(0.02)) == (59, 149)
    assert certify(np.linspace(0.5, 1, 59), [True] * 59, 0.05) == (0.5, 1, 0)
    assert certify(np.linspace(0.5, 1, 58), [True] * 58, 0.05) is None


def test_one_confident_mistake_does_not_end_the_search():
    assert certify(np.linspace(1, 0.5, 200), [False] + [True] * 199, 0.05).coverage == 1


def test_rows_of_equal_confidence_are_accepted_together():
    assert error_curve([1, 1, 0.5, 0.5], [True, False, True, True]) == [(1, 0.5, 0.5), (0.5, 1, 0.25)]
