PYTHON ?= python3
VENV ?= .venv
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT ?= What is the capital of France?
LOWEST ?= $(VENV)/lowest

UV ?= $(BIN)/uv
EXTRAS := dev,transformers,trellis,vision
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --disable-pip-version-check --constraint constraints.txt

.PHONY: run test test-slow test-lowest check-wheels check-arm check-emulated gpu bench-gguf sweep lint format docs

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

# On the floor of each range in pyproject.toml. TESTS narrows it.
test-lowest: $(LOWEST)/floors.txt
	$(LOWEST)/bin/python -m pytest --numprocesses=auto --maxprocesses=4 --dist=worksteal $(TESTS)

# Users of these platforms need no compiler, except for xatlas on Linux on Arm.
check-wheels: export MACOSX_DEPLOYMENT_TARGET = 14.0
check-wheels: WHEELS = $(UV) pip compile pyproject.toml --quiet --only-binary=:all: \
	--constraints=constraints.txt --extra=$(EXTRAS) --python-version=3.11 --python-platform
check-wheels: $(UV)
	$(WHEELS) aarch64-apple-darwin >/dev/null
	$(WHEELS) x86_64-pc-windows-msvc >/dev/null
	echo xatlas | $(WHEELS) aarch64-manylinux_2_31 --excludes=- >/dev/null

# Under qemu-user: a part of the checks on three Arm processors, or all of them, on old x86 ones too.
check-arm: $(VENV)/.dev
	$(BIN)/python scripts/emulate.py

check-emulated: $(VENV)/.dev
	$(BIN)/python scripts/emulate.py --all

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

$(BIN)/uv: | $(BIN)/pip
	$(INSTALL) uv

$(LOWEST)/floors.txt: pyproject.toml | $(UV)
	$(UV) venv --quiet --allow-existing --seed --python=$(PYTHON) $(LOWEST)
	grep -oE '"[A-Za-z0-9_-]+>=[0-9.]+' pyproject.toml | sed 's/"//; s/>=/==/' >$@.new
	$(UV) pip install --python=$(LOWEST) --constraints=$@.new --editable ".[$(EXTRAS)]"
	mv $@.new $@

$(VENV)/.core: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable .
	@touch $@

$(VENV)/.dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable ".[dev]"
	@touch $@ $(VENV)/.core
