import numpy as np
import pytest
from scipy.stats import binom

from benchmarks.alarm import draw, first_alarm
from tunewright.evaluate.threshold import certify, error_curve, next_risk, refutes, rows_needed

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


SIZES = {
    "60 groups of 10": lambda random: np.full(60, 10),
    "300 groups of 1 to 8": lambda random: random.integers(1, 9, 300),
    "a long tail of repeats": lambda random: np.minimum(random.zipf(2.0, 600), 50),
}


@pytest.mark.parametrize("error", [0.0501, 0.08])
@pytest.mark.parametrize("sizes", SIZES)
def test_the_bound_holds_where_the_rows_of_a_group_fail_together(sizes, error):
    random, trials, failures = np.random.default_rng(0), 200, 0
    for _ in range(trials):
        groups = np.repeat(np.arange(len(counts := SIZES[sizes](random))), counts)
        confidences, right = random.random(len(counts))[groups], (random.random(len(counts)) >= error)[groups]
        failures += certify(confidences, right, 0.05, groups) is not None
    assert failures / trials <= 0.05


def test_enough_groups_show_a_bound():
    confidences, groups = np.repeat(np.linspace(0.5, 1, 59), 10), np.repeat(np.arange(59), 10)
    assert certify(confidences, [True] * 590, 0.05, groups).coverage == 1
    assert certify(confidences[10:], [True] * 580, 0.05, groups[10:]) is None


def test_five_tries_on_a_growing_file_fail_at_most_one_time_in_twenty():
    random, trials, risks = np.random.default_rng(0), 300, []
    for _ in range(5):
        risks.append(next_risk(risks))
    failures = 0
    for _ in range(trials):
        confidences, right = random.random(1000), random.random(1000) >= 0.0501
        tries = zip(range(200, 1001, 200), risks, strict=True)
        failures += any(certify(confidences[:n], right[:n], 0.05, risk=risk) for n, risk in tries)
    assert sum(risks) < 0.05 and failures / trials <= 0.05


def test_a_bound_is_refuted_by_more_errors_than_chance_gives():
    assert [refutes([False] * n + [True] * (100 - n), range(100), 0.05) for n in (9, 10)] == [False, True]
    assert not refutes([False] * 10 + [True] * 90, [n // 10 for n in range(100)], 0.05)
    assert not refutes([], [], 0.05)


def test_the_alarm_is_seldom_false_however_often_it_is_looked_at():
    assert sum(np.isfinite(first_alarm(draw(seed, 100_000, 0))) for seed in range(60)) <= 3


@pytest.mark.parametrize("good", [0, 50_000])
def test_the_alarm_soon_finds_a_rise_whenever_it_begins(good):
    assert 0 < np.median([first_alarm(draw(seed, good, 2000)) - good for seed in range(15)]) <= 300
