PYTHON ?= python3
# For a part of the suite: make test TESTS=tests/plugins
TESTS ?=
WORKERS ?= 2
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
OLDEST := $(shell sed -n 's/.*"torch>=\(.*\)".*/\1/p' pyproject.toml)
OLD_TORCH := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/tunewright-ci/torch-$(OLDEST).0
OLD_TORCH_TESTS := tests/backends/test_torch_fast.py tests/core/operations/test_spine.py

.PHONY: install quickstart test test-slow test-oldest-torch test-manual gpu-check lint docs

install: .venv/.installed

quickstart: .venv/.installed
	$(BIN)/tunewright run quickstart

test: .venv/.installed-dev
	tests/install_programs.sh
	$(BIN)/pytest --numprocesses $(WORKERS) --dist loadfile -m 'not slow and not manual' $(TESTS)

test-slow: .venv/.installed-dev
	tests/install_programs.sh
	$(BIN)/pytest --numprocesses $(WORKERS) --dist loadfile -m 'slow and not manual' $(TESTS)

# A part of the suite on the oldest torch that pyproject.toml admits, which is put ahead of the installed one.
test-oldest-torch: .venv/.installed-dev $(OLD_TORCH)
	PYTHONPATH=$(OLD_TORCH) $(BIN)/python -c 'import torch; assert torch.__version__.startswith("$(OLDEST).")'
	PYTHONPATH=$(OLD_TORCH) $(BIN)/pytest --numprocesses $(WORKERS) --dist loadfile $(OLD_TORCH_TESTS)

$(OLD_TORCH): | .venv/.installed
	rm -rf $@.partial
	$(BIN)/python -m pip install --quiet --no-compile --no-warn-conflicts --target $@.partial 'torch==$(OLDEST).0'
	mv $@.partial $@

# What CI leaves out, such as every family in docs/reference/models.md.
test-manual: .venv/.installed-dev
	$(BIN)/pytest --numprocesses $(WORKERS) --dist loadgroup -m manual $(TESTS)

# The CUDA tests, then benchmarks beside TRL. Once installed it downloads nothing. It writes gpu-check.json.
gpu-check: .venv/.installed-dev
	$(BIN)/python -m benchmarks.gpu_check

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
