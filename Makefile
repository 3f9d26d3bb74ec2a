PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

# transformers needs tokenizers 0.23, so 1.0 has a folder of its own.
export NLPDL_TOKENIZERS_1 := $(CURDIR)/.venv/tokenizers-1
# So has the newest fastcore, which users get and the tests' peers can't use.
export NLPDL_NEWEST_FASTCORE := $(CURDIR)/.venv/newest-fastcore

# For `make quick`: fast test files of each layer, from reading files to the command line.
QUICK := frames text_csv vocab splitters tokenize corpus batch_plans resume \
	language_model_loader token_budget_loader callbacks text_dataloaders dialog_readers \
	dialog_loader transformer_data own_task formats cli demo

.PHONY: demo test quick lint export check-export check-packaging bench docs

demo: $(INSTALLED)
	$(BIN)/nlpdl demo $(SOURCE)

# The tests start some hundred processes, and each would compile the package if Python is set not
# to write bytecode.
test: $(INSTALLED)
	$(BIN)/python -m compileall -q nlpdl
	$(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal $(ARGS)

quick:
	NLPDL_DATA= $(MAKE) test ARGS="$(QUICK:%=tests/test_%.py) $(ARGS)"

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

export: $(INSTALLED)
	$(BIN)/ruff format .
	$(BIN)/nbdev-clean
	$(BIN)/nbdev-export

check-export: $(INSTALLED)
	scripts/check_export.sh

check-packaging: $(INSTALLED)
	PYTHON=$(PYTHON) scripts/check_packaging.sh

bench: $(INSTALLED)
	$(BIN)/python -m benchmarks $(ARGS)
	$(BIN)/python -m benchmarks.report

docs: $(INSTALLED)
	@command -v quarto >/dev/null || { echo "make docs needs Quarto: https://quarto.org"; exit 1; }
	rm -rf _proc
	$(BIN)/python -m scripts.pages
	PYTHONPATH="$(CURDIR)" $(BIN)/nbdev-docs
	$(BIN)/python -m scripts.finish_docs

$(INSTALLED): settings.ini setup.py
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -e ".[hf,sentencepiece,transformers,s3,dask,ddp,dev]"
	$(BIN)/pip install --quiet --upgrade --no-deps --target "$(NLPDL_TOKENIZERS_1)" "tokenizers>=1,<2"
	$(BIN)/pip install --quiet --upgrade --no-deps --target "$(NLPDL_NEWEST_FASTCORE)" fastcore
# The tests read TRL's chat templates and never import it, so it needs none of its dependencies.
	$(BIN)/pip install --quiet --no-deps trl
	touch $@
