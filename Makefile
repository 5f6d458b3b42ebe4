PYTHON ?= python3
BIN := .venv/bin
PROJECTS := .venv/projects

.PHONY: demo test sweep projects lint benchmark

demo: .venv/demo.installed
	$(BIN)/python examples/demo.py

test: .venv/dev.installed
	$(BIN)/pytest -n 2 -m "not slow"

sweep: .venv/dev.installed
	$(BIN)/pytest -n 2 -m slow

projects: $(PROJECTS)/installed
	$(PROJECTS)/bin/python -m pytest -n 2 tests/projects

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

# It sees the main environment's packages behind its own, so torch is installed once and its own pins win.
$(PROJECTS)/installed: tests/projects/requirements.txt .venv/dev.installed
	$(BIN)/python -m venv --clear --without-pip $(PROJECTS)
	$(BIN)/python -c 'import site; print(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")' \
		> "$$($(PROJECTS)/bin/python -c 'import site; print(site.getsitepackages()[0])')/main.pth"
	$(PROJECTS)/bin/python -m pip install --quiet --no-warn-conflicts --requirement $<
	touch $@
