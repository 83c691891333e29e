"""Cross-validation: its folds, and its allowance for rows that were no independent trials."""

import numpy as np
import pytest

from benchmarks.folds import trial
from tunewright import Example
from tunewright.evaluate.folds import allow_for_folds, deal_folds


def test_folds_spread_each_label_and_keep_related_rows_together():
    rows = [
        Example(f"{n}{mark}", [{"role": "user", "content": f"row {n}{mark}"}], "abc"[n % 3])
        for n in range(30)
        for mark in ("", "!")
    ]
    folds = deal_folds(rows, 0)
    assert sorted(e.id for fold in folds for e in fold) == sorted(e.id for e in rows)
    for fold in folds:
        assert sorted(e.target for e in fold) == list("aaaabbbbcccc")
        assert len({e.id.strip("!") for e in fold}) == 6


@pytest.mark.parametrize(("p_value", "verdict"), [(0.01, "unclear"), (0.001, "better")])
def test_a_narrow_lead_in_cross_validation_is_not_better(p_value, verdict):
    lead = {"baseline": "base", "candidate": "ours", "delta": 0.1, "ci95": [0.02, 0.18], "verdict": "better"}
    models = [{"name": name, "metrics": {"accuracy": 0.9}, "ci95": [0.8, 0.98]} for name in ("base", "ours")]
    result = {"metric": "accuracy", "models": models, "baselines": [], "baseline_comparisons": []}
    allow_for_folds(result := result | {"comparisons": [lead | {"p_value": p_value}]})
    assert result["conclusion"]["verdict"] == verdict
    assert result["conclusion"]["ci95"] == pytest.approx([-0.02, 0.22])
    assert result["models"][1]["ci95"] == pytest.approx([0.75, 1])


def test_the_intervals_hold_the_truth_in_a_simulation():
    random, labels = np.random.default_rng(0), np.repeat(range(30), 100)
    vectors = (0.7 * random.normal(size=(30, 16))[labels] + random.normal(size=(3000, 16))).astype("f")
    trials = [trial(vectors, labels, 5, random) for _ in range(100)]
    for name in ("accuracy", "gain", "tie"):
        assert np.mean([each[name] for each in trials]) >= 0.95
