PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
BIN := $(abspath $(VENV))/bin

.PHONY: demo quick test device coverage lint types layers docs vsix

demo: $(VENV)/.installed
	$(BIN)/python fixtures/demo/run.py

# What answers within a minute: the tests that start no process and compile nothing.
QUICK := tests/rules tests/gradlint/config tests/gradlint/test_docs.py tests/runtime/verify/test_planted_faults.py \
	tests/runtime/verify/test_evidence.py

quick: lint layers
	$(BIN)/python -m pytest -q $(QUICK)

test: lint types layers device
	$(BIN)/python -m pytest -q -n auto

# The tests that take a device, on a simulated accelerator.
device: $(VENV)/lib/libsimdevice.so
	$(BIN)/python -m pytest -q -n auto --simdevice tests/runtime

$(VENV)/lib/libsimdevice.so: fixtures/simdevice/sim.cpp $(VENV)/.installed
	torch=$$($(BIN)/python -c "import torch; print(torch.__path__[0])") \
	&& $(CXX) -std=c++20 -w -shared -fPIC -I"$$torch/include" $< \
		-L"$$torch/lib" -Wl,-rpath,"$$torch/lib" -lc10 -ltorch_cpu -o $@

coverage: $(VENV)/.installed
	$(BIN)/coverage erase
	$(BIN)/coverage run -m pytest -q -n auto; status=$$?; \
	$(BIN)/coverage combine -q && $(BIN)/coverage report && exit $$status

docs: $(VENV)/.installed
	$(BIN)/gradlint rule --all > docs/rules.md

# The VS Code extension, as editors/vscode/gradlint.vsix. It needs Node.js 20 or newer.
vsix:
	cd editors/vscode && npm install --no-audit --no-fund && npm run package

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

# These tools cannot follow the mapping of rules/ and runtime/ into the package, so they get a copy.
AS_INSTALLED = folder=$$(mktemp -d) && trap 'rm -r "$$folder"' EXIT && cp -Rp gradlint "$$folder" \
	&& cp -Rp rules runtime "$$folder/gradlint" && cd "$$folder"

types: $(VENV)/.installed
	@$(AS_INSTALLED) \
	&& $(BIN)/mypy --config-file "$(CURDIR)/pyproject.toml" --cache-dir "$(CURDIR)/.mypy_cache" -p gradlint

layers: $(VENV)/.installed
	@$(AS_INSTALLED) && $(BIN)/lint-imports --config "$(CURDIR)/pyproject.toml" --no-cache

$(VENV)/.installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet "$(TORCH)" --editable ".[dev]"
	$(BIN)/python -m compileall -q gradlint rules runtime
	touch $@
