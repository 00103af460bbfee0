# Each target makes the virtual environment that it needs.
# For another torch: make test VENV=.venv-2.11 TORCH=torch==2.11.0
# ALSO names more packages to test beside.
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch
ALSO ?=
TESTS ?=

.PHONY: run test stress lint

run: $(VENV)/.installed
	$(VENV)/bin/pullback bench --quick

test: $(VENV)/.installed-dev
	$(VENV)/bin/pytest -n auto --maxprocesses 8 $(TESTS)

stress: $(VENV)/.installed-dev
	$(VENV)/bin/pytest -n auto -m stress $(TESTS)

lint: $(VENV)/.installed-dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

$(VENV)/bin/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(VENV)/bin/pip
	$(VENV)/bin/pip install --no-compile '$(TORCH)' -e .
	touch $@

$(VENV)/.installed-dev: pyproject.toml | $(VENV)/bin/pip
	$(VENV)/bin/pip install --no-compile '$(TORCH)' $(ALSO) -e '.[dev]'
	touch $@ $(VENV)/.installed
