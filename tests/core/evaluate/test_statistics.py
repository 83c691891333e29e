import numpy as np
import pytest
from scipy.stats import binomtest

from tunewright import paired_test
from tunewright.evaluate.statistics import holm, mean_interval, verdict

TRIALS = 1000
# Three standard errors of a 5% rate over that many trials.
NOISE = 3 * (0.05 * 0.95 / TRIALS) ** 0.5


def right_or_wrong(random, size, gain):
    """Examples differ in difficulty, so the two models' scores are correlated."""
    chance = random.uniform(0.1, 0.8, size)
    return random.random(size) < chance, random.random(size) < chance + gain, None


def graded(random, size, gain):
    level = random.normal(0, 1, size)
    return level + random.normal(0, 0.5, size), level + gain + random.normal(0, 0.5, size), None


def clustered(random, size, gain):
    """Three examples to a problem, on which a model's luck is shared."""
    problems = np.arange(size) // 3
    luck = random.normal(0, 1, (2, size // 3))[:, problems] + random.normal(0, 0.3, (2, size))
    return luck[0], luck[1] + gain, problems.tolist()


def simulate(draw, size, gain, trials=TRIALS):
    random = np.random.default_rng(0)
    return [paired_test(*draw(random, size, gain)) for _ in range(trials)]


def coverage(tests, truth):
    return np.mean([test.ci95[0] <= truth <= test.ci95[1] for test in tests])


@pytest.mark.parametrize("size", [30, 300])
@pytest.mark.parametrize("draw", [right_or_wrong, graded, clustered])
def test_equal_models_are_rarely_told_apart_and_intervals_cover_the_truth(draw, size, monkeypatch):
    monkeypatch.setattr("tunewright.evaluate.statistics.PERMUTATIONS", 303)  # valid at any count, and quick
    tests = simulate(draw, size, gain=0)
    assert np.mean([verdict(test.delta, test.p_value) != "unclear" for test in tests]) <= 0.05 + NOISE
    assert coverage(tests, 0) == pytest.approx(0.95, abs=NOISE)


@pytest.mark.parametrize("size", [30, 300])
def test_intervals_cover_a_real_gain(size):
    assert coverage(simulate(right_or_wrong, size, gain=0.15), 0.15) == pytest.approx(0.95, abs=NOISE)


@pytest.mark.parametrize("draw", [right_or_wrong, graded])
def test_a_real_gain_is_found(draw):
    tests = simulate(draw, 300, gain=0.2, trials=20)
    assert {verdict(test.delta, test.p_value) for test in tests} == {"better"}


def test_binary_scores_get_the_exact_mcnemar_test():
    test = paired_test([1] * 78 + [0] * 12 + [1] * 3 + [0] * 7, [1] * 78 + [1] * 12 + [0] * 3 + [0] * 7)
    assert (test.method, test.delta) == ("mcnemar", pytest.approx(0.09))
    assert test.p_value == pytest.approx(binomtest(12, 15).pvalue)


def test_agreement_on_every_example_still_leaves_an_interval():
    test = paired_test([1] * 30, [1] * 30)
    assert test.p_value == 1
    # Tango's bound without discordant pairs is z² / (n + z²).
    assert test.ci95 == pytest.approx((-0.1135, 0.1135), abs=1e-4)


def test_repeating_one_problem_adds_no_evidence():
    assert paired_test([0] * 40, [1] * 40).p_value < 1e-9
    assert paired_test([0] * 40, [1] * 40, ["a", "b"] * 20).p_value == 0.5
    assert mean_interval([1] * 40, ["a"] * 40) is None


def test_holm():
    assert holm([0.04, 0.01, 0.03]) == pytest.approx([0.06, 0.03, 0.06])


@pytest.mark.parametrize("score", [1, 0.5])
def test_one_repeated_prompt_does_not_make_agreement_a_proof(score):
    clusters = [*range(10), 0]
    low, high = paired_test([score] * 11, [score] * 11, clusters).ci95
    assert low == -high < -0.27
    assert mean_interval([1] * 11, clusters) == pytest.approx((0.71, 1), abs=0.01)


@pytest.mark.parametrize("samples", [1, 2])
def test_a_model_five_points_worse_rarely_passes_on_thirty_rows(samples):
    random, clusters = np.random.default_rng(0), [*range(29), 0]
    worse = (random.random((300, 30, samples)) > 0.05).mean(2)
    assert np.mean([paired_test(np.ones(30), scores, clusters).ci95[0] > -0.02 for scores in worse]) <= 0.05
