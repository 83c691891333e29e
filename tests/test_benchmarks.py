"""The benchmarks are too slow for the tests, but must not fall behind the code."""

import importlib
import pkgutil

import pytest

import benchmarks
from benchmarks.measure import middle_round


@pytest.mark.parametrize("name", [module.name for module in pkgutil.iter_modules(benchmarks.__path__)])
def test_a_benchmark_imports_and_says_what_it_measures(name):
    assert importlib.import_module(f"benchmarks.{name}").__doc__


def test_rounds_give_the_median_and_the_spread_of_the_ratio():
    rounds = [
        {"ours": {"seconds": ours}, "peer": {"seconds": peer}} for ours, peer in [(2, 6), (1, 5), (4, 8)]
    ]
    assert middle_round(rounds) == {
        "ours": {"seconds": 2, "spread_s": "1 to 4"},
        "peer": {"seconds": 6, "spread_s": "5 to 8", "ratios": "2 to 5"},
    }
