PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
BIN := $(abspath $(VENV))/bin

.PHONY: demo test lint types docs

demo: $(VENV)/.installed
	$(BIN)/python fixtures/demo/run.py

test: lint types
	$(BIN)/python -m pytest -q -n auto

docs: $(VENV)/.installed
	$(BIN)/gradlint rule --all > docs/rules.md

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

# mypy cannot follow the mapping of rules/ and runtime/ into the package, so it is given links.
types: $(VENV)/.installed
	@folder=$$(mktemp -d) && trap 'rm -r "$$folder"' EXIT && mkdir "$$folder/gradlint" \
	&& ln -s "$(CURDIR)"/gradlint/* "$(CURDIR)/rules" "$(CURDIR)/runtime" "$$folder/gradlint" \
	&& cd "$$folder" \
	&& $(BIN)/mypy --config-file "$(CURDIR)/pyproject.toml" --cache-dir "$(CURDIR)/.mypy_cache" -p gradlint

$(VENV)/.installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet "$(TORCH)" --editable ".[dev]"
	$(BIN)/python -m compileall -q gradlint rules runtime
	touch $@
