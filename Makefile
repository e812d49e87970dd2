PYTHON ?= python3
BIN := .venv/bin

.PHONY: gate test

gate: .venv/installed
	$(BIN)/pytest -m bf16 --benchmark-json out.json

test: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest --benchmark-disable

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
