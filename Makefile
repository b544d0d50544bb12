# Each target does its own set-up in $(VENV). It needs Python 3.10 or later and a C++20 compiler.

PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
PYTEST_ARGS ?=

BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --no-compile
CXX_FILES := $(shell find src -name '*.cc' -o -name '*.h')
BUILD_INPUTS := pyproject.toml $(wildcard CMakeLists.txt cmake/*) $(CXX_FILES)
PACKAGE := $(VENV)/package.stamp
DEVELOPMENT := $(VENV)/development.stamp
HAS_GPU := $(shell nvidia-smi -L 2>/dev/null | head -n 1 | grep ^GPU)

# pip leaves bytecode to the first import, which needs a small part of it.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-gpu lint format clean

# With a GPU, the demo also runs a kernel on torch tensors.
demo: $(if $(HAS_GPU),$(DEVELOPMENT),$(PACKAGE))
	$(BIN)/python examples/demo.py

test: $(DEVELOPMENT)
	$(BIN)/python -m pytest --numprocesses=auto --maxprocesses=8 --dist=worksteal $(PYTEST_ARGS)

# One test at a time: some need the whole GPU.
test-gpu: $(DEVELOPMENT)
	$(BIN)/python -m pytest --tirx-gpu -rs $(PYTEST_ARGS)

lint: $(DEVELOPMENT)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	$(BIN)/lint-imports --no-logo
	$(BIN)/python .ci/check_layers.py
	$(BIN)/mypy

format: $(DEVELOPMENT)
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	@$(BIN)/clang-format -i $(CXX_FILES)

clean:
	rm -rf .venv build dist

$(VENV)/pyvenv.cfg:
	$(PYTHON) -m venv $(VENV)

$(PACKAGE): $(BUILD_INPUTS) | $(VENV)/pyvenv.cfg
	$(INSTALL) --editable .
	touch $@

$(DEVELOPMENT): $(BUILD_INPUTS) | $(VENV)/pyvenv.cfg
	$(INSTALL) --editable '.[test,lint]' '$(TORCH)'
	touch $@ $(PACKAGE)
