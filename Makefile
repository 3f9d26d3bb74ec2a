PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint export bench

demo: .venv/.installed
	$(BIN)/nlpdl demo $(SOURCE)

test: .venv/.installed
	$(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile $(ARGS)

lint: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

export: .venv/.installed
	$(BIN)/ruff format .
	$(BIN)/nbdev-clean
	$(BIN)/nbdev-export

bench: .venv/.installed
	$(BIN)/python -m benchmarks $(ARGS)

.venv/.installed: settings.ini setup.py
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -e ".[hf,dask,ddp,dev]"
	touch $@
