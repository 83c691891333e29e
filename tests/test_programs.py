"""Tests that lack a program are skipped with advice, and fail in CI. Slow ones are listed by their names."""

from pathlib import Path

import pytest

from tests.tiers import LISTED

TESTS = """
import pytest
from tests.programs import need

@pytest.mark.needs("julia")
def test_marked(): pass

def test_asking_as_it_runs(): need("node", "julia")

@pytest.mark.needs("node")
def test_with_its_program(): pass

@pytest.mark.skip(reason="for another cause")
def test_skipped(): pass
"""


@pytest.fixture
def run_with_node_alone(pytester, monkeypatch):
    (pytester.path / "node").touch(0o755)
    monkeypatch.setenv("PATH", str(pytester.path))
    pytester.makepyfile(TESTS)
    return lambda: pytester.runpytest("--disable-plugin-autoload", "-p", "tests.programs")


def test_the_last_lines_say_what_to_install(run_with_node_alone, monkeypatch):
    monkeypatch.delenv("CI", raising=False)
    result = run_with_node_alone()
    result.assert_outcomes(passed=1, skipped=3)
    assert result.ret == 0 and "To run 2 more, install Julia (" in "".join(result.outlines[-3:])


def test_in_ci_a_missing_program_fails(run_with_node_alone, monkeypatch):
    monkeypatch.setenv("CI", "true")
    result = run_with_node_alone()
    result.assert_outcomes(passed=1, skipped=1, failed=1, errors=1)
    assert "Missing program: Julia" in result.stdout.str()


def test_every_line_of_the_list_of_slow_tests_names_a_test():
    def exists(line):
        file, _, function = line.partition("[")[0].partition("::")
        path = Path(__file__).parent / file
        return path.exists() and (function in ("", "*") or f"def {function}(" in path.read_text())

    assert [line for line in LISTED if not exists(line)] == []
