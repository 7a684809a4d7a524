PYTHON ?= python3
VENV ?= .venv
# More packages for the tests, such as those of the likeness extra.
ALSO ?=
BIN := $(VENV)/bin

.PHONY: demo test benchmark install

demo: install
	@$(BIN)/beliefrl demo

test: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest -n 2 --dist worksteal

benchmark: $(VENV)/.benchmark
	$(BIN)/python -m benchmarks.core

install: $(VENV)/.installed

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else "beliefrl needs Python 3.11 or newer. Try: make demo PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet -c constraints.txt -e .
	@touch $@

$(VENV)/.dev $(VENV)/.benchmark: $(VENV)/.%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile -c constraints.txt -e '.[$*]' $(ALSO)
	@touch $@ $(VENV)/.installed
