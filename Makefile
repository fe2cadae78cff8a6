PYTHON ?= python3
VENV ?= .venv
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT ?= What is the capital of France?

BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --disable-pip-version-check --constraint constraints.txt

.PHONY: run test test-slow gpu bench-gguf sweep lint format docs

run: $(VENV)/.core
	$(BIN)/braze generate $(MODEL) "$(PROMPT)"

# Many tests start a Python of their own, which should find its bytecode ready.
test: $(VENV)/.dev
	$(BIN)/python -m compileall -q src
	$(BIN)/python -m pytest --numprocesses=auto --maxprocesses=4 --dist=worksteal

test-slow: $(VENV)/.dev
	$(INSTALL) --editable ".[clients]"
	$(BIN)/python -m pytest -m slow
	$(BIN)/python -m pytest tests/slow

gpu: $(VENV)/.dev
	$(BIN)/python -m benchmarks.gpu_report

bench-gguf: $(VENV)/.core
	$(INSTALL) llama-cpp-python transformers
	$(BIN)/python -m benchmarks.llm.same_file

sweep: $(VENV)/.dev
	$(BIN)/python -m tests.llm.sweep

lint: $(VENV)/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy --strict src
	$(BIN)/lint-imports

format: $(VENV)/.dev
	$(BIN)/ruff format
	$(BIN)/ruff check --fix

docs: $(VENV)/.core
	$(BIN)/python -m braze.settings.page > docs/settings.md

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "Braze needs Python 3.11 or later: make PYTHON=python3.12 $(MAKECMDGOALS)" >&2; exit 1; }
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable .
	@touch $@

$(VENV)/.dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable ".[dev]"
	@touch $@ $(VENV)/.core
