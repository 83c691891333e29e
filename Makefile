PYTHON ?= python3
# For a part of the suite: make test TESTS=tests/plugins
TESTS ?=
WORKERS ?= 2
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: install quickstart test test-slow test-manual lint docs

install: .venv/.installed

quickstart: .venv/.installed
	$(BIN)/tunewright run quickstart

test: .venv/.installed-dev
	tests/install_programs.sh
	$(BIN)/pytest --numprocesses $(WORKERS) --dist loadfile -m 'not slow and not manual' $(TESTS)

test-slow: .venv/.installed-dev
	tests/install_programs.sh
	$(BIN)/pytest --numprocesses $(WORKERS) --dist loadfile -m 'slow and not manual' $(TESTS)

# What CI leaves out, such as every family in docs/reference/models.md.
test-manual: .venv/.installed-dev
	$(BIN)/pytest --numprocesses $(WORKERS) --dist loadgroup -m manual $(TESTS)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python -m tools.reference --check

# Writes docs/reference/ from the code.
docs: .venv/.installed-dev
	$(BIN)/python -m tools.reference

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP) torch
	$(PIP) --editable .
	touch $@

.venv/.installed-dev: .venv/.installed
	$(PIP) --editable '.[dev]'
	touch $@
