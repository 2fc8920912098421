PYTHON ?= python3
VENV ?= .venv
COCO ?= $(or $(CAPSIGHT_SHARED),../shared)/data/coco
DEVICE ?= cuda
BIN := $(VENV)/bin

.PHONY: run test test-survival test-slow gpu-check bench docs lint install

run: install
	$(BIN)/capsight run

test: $(VENV)/.installed-dev
	$(BIN)/pytest -n 2 --dist loadgroup $(ARGS)

test-survival: $(VENV)/.installed-dev
	$(BIN)/pytest -n 2 -m survival $(ARGS)

test-slow: $(VENV)/.installed-dev
	scripts/install $(BIN) ".[team]"
	$(BIN)/pytest -m slow $(ARGS)

# It installs nothing, since a GPU machine may have no network.
gpu-check:
	scripts/gpu-check $(or $(wildcard $(BIN)/python),$(PYTHON)) "$(or $(OUT),gpu-check)" --device $(DEVICE) $(ARGS)

bench: install
	scripts/install $(BIN) ".[bench]"
	PYTHONPATH=benchmarks $(BIN)/python -P -m speed "$(COCO)" "$(or $(OUT),bench.json)" $(ARGS)

docs: $(VENV)/.installed-dev
	$(BIN)/python -P scripts/write_reference.py
	$(BIN)/mkdocs build --strict

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	scripts/check-as-installed $(BIN)

install: $(VENV)/.installed

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml requirements.lock | $(BIN)/python
	scripts/install $(BIN) .
	touch $@

$(VENV)/.installed-dev: pyproject.toml requirements.lock | $(BIN)/python
	scripts/install $(BIN) ".[dev]"
	touch $(VENV)/.installed $@
