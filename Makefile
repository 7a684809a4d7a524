PYTHON ?= python3
VENV ?= .venv
# More packages for the tests, such as those of the likeness extra.
ALSO ?=
BIN := $(VENV)/bin

.PHONY: demo test lint quick-tests promises test-all docs benchmark install

demo: install
	@$(BIN)/beliefrl demo

test: lint quick-tests

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

quick-tests: $(VENV)/.dev
	$(BIN)/pytest -n 2 --dist worksteal

# The slow tests that guard our promises: conformance, released files, the docs' examples, users' parts,
# FMUs, limits, calibration, learning from one controller, and no false alarm on well-known environments.
promises: $(VENV)/.dev
	$(BIN)/pytest -n 2 --dist worksteal --slow -m slow \
		tests/methods/test_conformance.py tests/store/test_released.py tests/test_docs.py \
		tests/deploy tests/envs/test_own_state.py tests/methods/test_parts.py \
		tests/envs/test_fmu.py tests/training/test_limits.py \
		tests/methods/test_hindsight.py tests/training/test_init.py tests/estimation

test-all: test
	$(BIN)/pytest -n 2 --dist worksteal --slow -m slow

docs: $(VENV)/.docs
	$(BIN)/sphinx-build --fail-on-warning --quiet docs build/site

benchmark: $(VENV)/.benchmark
	$(BIN)/python -m benchmarks.core

install: $(VENV)/.installed

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else "beliefrl needs Python 3.11 or newer. Try: make demo PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet -c constraints.txt -e .
	@touch $@

$(VENV)/.dev $(VENV)/.docs $(VENV)/.benchmark: $(VENV)/.%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile -c constraints.txt -e '.[$*]' $(ALSO)
	@touch $@ $(VENV)/.installed
