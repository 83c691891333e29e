"""Gives the marker `slow` to the tests that `make test` leaves to `make test-slow`."""

from pathlib import Path

import pytest

LARGE_PROGRAMS = {"julia", "llama-server", "llama-tokenize", "ollama"}
LINES = Path(__file__).with_name("slow.txt").read_text(encoding="utf-8").splitlines()
LISTED = {line for line in LINES if line and not line.startswith("#")}


def is_slow(item):
    test = item.nodeid.removeprefix("tests/")
    programs = {program for marker in item.iter_markers("needs") for program in marker.args}
    file, function = test.partition("::")[0], test.partition("[")[0]
    return bool(LISTED & {file, function, test} or programs & LARGE_PROGRAMS or "real_model" in item.keywords)


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    for item in filter(is_slow, items):
        item.add_marker(pytest.mark.slow)
