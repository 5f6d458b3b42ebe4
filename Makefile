PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test sweep lint benchmark

demo: .venv/demo.installed
	$(BIN)/python examples/demo.py

test: .venv/dev.installed
	$(BIN)/pytest -n 2 -m "not slow"

sweep: .venv/dev.installed
	$(BIN)/pytest -n 2 -m slow

lint: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: .venv/benchmark.installed
	$(BIN)/python -m benchmarks

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/%.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
