PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: setup demo test lint bench lowest

setup: .venv/.dev

demo: .venv/.core
	$(BIN)/bulwarq demo --out out/demo

test: lint
	$(BIN)/pytest --numprocesses 2

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.bench .venv-mindquantum/.ready
	$(BIN)/python -m benchmarks.headline

# The tests again, with each "name>=version" in pyproject.toml held at exactly that version.
lowest:
	$(PYTHON) -m venv .venv-lowest
	grep -oE '[][a-z0-9-]+>=[0-9.]+' pyproject.toml | sed -E 's/(\[.*\])?>=/==/' > .venv-lowest/floors.txt
	.venv-lowest/bin/python -m pip install --quiet --constraint .venv-lowest/floors.txt --editable '.[dev]'
	.venv-lowest/bin/python -m pytest --numprocesses 2

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.core: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) --editable .
	touch $@

.venv/.dev .venv/.bench: .venv/.%: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) --editable '.[$*]'
	touch $@ .venv/.core

# MindQuantum's pins clash with ours, so it gets an environment of its own.
.venv-mindquantum/.ready:
	$(PYTHON) -m venv .venv-mindquantum
	.venv-mindquantum/bin/python -m pip install --quiet mindquantum==0.12.0
	touch $@
