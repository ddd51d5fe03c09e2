PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check -c constraints.txt
QUICK := abstract oracles generators ops/test_records.py execution/test_sandbox.py \
	reduction/test_reducer.py test_fixtures.py
export ORT_DISABLE_TELEMETRY := 1

.PHONY: fuzz fuzz-all install test quick docs lint

fuzz: .venv/.core
	$(BIN)/neuri fuzz backend.type=onnxruntime fuzz.time=30s fuzz.root=fuzz_report

fuzz-all: .venv/.all
	$(BIN)/neuri fuzz backend.type=all fuzz.time=10m fuzz.root=fuzz_report

install: .venv/.all

test: .venv/.all
	$(BIN)/python -m compileall -q neuri
	$(BIN)/pytest -n 2 --dist worksteal

quick: .venv/.all
	$(BIN)/pytest -n 2 --dist worksteal $(addprefix tests/,$(QUICK))

docs: .venv/.all
	$(BIN)/python -m neuri.cli.keys docs/commands.md

lint: .venv/.all
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.core: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) -e .
	@touch $@

.venv/.all: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) -e ".[all,dev]"
	@touch $@ .venv/.core
