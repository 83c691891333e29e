"""Gives the marker `slow` to the tests that `make test` leaves to `make test-slow`."""

import re
from pathlib import Path

import pytest

LARGE_PROGRAMS = {"julia", "llama-server", "llama-tokenize", "ollama"}
LINES = Path(__file__).with_name("slow.txt").read_text(encoding="utf-8").splitlines()
LISTED = [line for line in LINES if line and not line.startswith("#")]
PATTERN = re.compile("|".join(re.escape(line).replace(r"\*", ".*") + r"($|::|\[)" for line in LISTED))


def is_slow(item):
    programs = {program for marker in item.iter_markers("needs") for program in marker.args}
    listed = PATTERN.match(item.nodeid.removeprefix("tests/"))
    return bool(listed or programs & LARGE_PROGRAMS or item.get_closest_marker("real_model"))


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    for item in filter(is_slow, items):
        item.add_marker(pytest.mark.slow)
