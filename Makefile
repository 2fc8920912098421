PYTHON ?= python3
VENV ?= .venv
COCO ?= $(or $(CAPSIGHT_SHARED),../shared)/data/coco
OUT ?= bench.json
BIN := $(VENV)/bin

.PHONY: run test test-survival test-slow bench lint install

run: install
	$(BIN)/capsight run

test: $(VENV)/.installed-dev
	$(BIN)/pytest -n 2 --dist loadgroup $(ARGS)

test-survival: $(VENV)/.installed-dev
	$(BIN)/pytest -n 2 -m survival $(ARGS)

test-slow: $(VENV)/.installed-dev
	$(BIN)/python -m pip install --editable ".[team]" playwright
	$(BIN)/pytest -m slow $(ARGS)

bench: install
	$(BIN)/python -m pip install --quiet --editable ".[bench]"
	PYTHONPATH=benchmarks $(BIN)/python -P -m speed "$(COCO)" "$(OUT)" $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	scripts/check-as-installed $(BIN)

install: $(VENV)/.installed

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --editable .
	touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --editable ".[dev]"
	touch $(VENV)/.installed $@
