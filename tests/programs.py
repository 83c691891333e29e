"""How a test says that it needs a program: `@pytest.mark.needs("node")`, or `need("node")` as it runs.

Without the program the test is skipped, and the run's last lines say what to install. In CI it fails.
"""

import os
import shutil
import sys
from collections import Counter

import pytest

SANDBOX = "sandbox-exec" if sys.platform == "darwin" else "bwrap"
LLAMA_CPP = "llama.cpp (micromamba install -c conda-forge llama.cpp, or brew install llama.cpp)"
PACKAGES = {
    "bwrap": "bubblewrap (apt install bubblewrap, or dnf install bubblewrap)",
    "node": "Node.js (apt install nodejs, or brew install node)",
    "julia": "Julia (micromamba install -c conda-forge julia, or brew install julia)",
    "npm": "npm (apt install npm, or brew install node)",
    "ollama": "Ollama (micromamba create -n ollama -c conda-forge ollama, or brew install ollama)",
    "llama-server": LLAMA_CPP,
    "llama-tokenize": LLAMA_CPP,
}
REASON = "Missing program: "


def need(*programs):
    """Go on only if all of these programs are on PATH."""
    for program in programs:
        if not shutil.which(program):
            reason = REASON + PACKAGES.get(program, program)
            if os.environ.get("CI", "").lower() in ("true", "1"):
                pytest.fail(f"{reason}. CI may skip no test for that: install it in .ci/run.", pytrace=False)
            pytest.skip(reason)


def pytest_configure(config):
    config.addinivalue_line("markers", "needs(*programs): skips without these programs, or fails in CI")


def pytest_runtest_setup(item):
    for marker in item.iter_markers("needs"):
        need(*marker.args)


def pytest_terminal_summary(terminalreporter):
    reasons = [report.longrepr[2] for report in terminalreporter.stats.get("skipped", ())]
    missing = Counter(reason.partition(REASON)[2] for reason in reasons if REASON in reason)
    if missing:
        terminalreporter.section("tests skipped for a missing program", yellow=True)
    for package, count in missing.most_common():
        terminalreporter.line(f"To run {count} more, install {package}.")
