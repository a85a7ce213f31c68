PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := .venv/bin

.PHONY: demo test test-all lint docs

demo: .venv/installed
	$(BIN)/pyro-devguide run configs/eight_schools.yaml --overwrite

test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist worksteal -q

test-all: lint
	$(BIN)/pip install --quiet "$(TORCH)" --editable ".[compiler]"
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist worksteal -q --slow

lint: .venv/installed-for-tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/installed-for-docs
	$(BIN)/mkdocs build

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: setup.cfg | $(BIN)/pip
	$(BIN)/pip install --quiet "$(TORCH)" --editable .
	touch $@

.venv/installed-for-tests: setup.cfg | $(BIN)/pip
	$(BIN)/pip install --quiet "$(TORCH)" --editable ".[test]"
	touch $@ .venv/installed

# The reference is read from the source, so this needs no torch.
.venv/installed-for-docs: | $(BIN)/pip
	$(BIN)/pip install --quiet "mkdocs>=1.6,<2" "mkdocstrings-python>=1.16"
	touch $@
