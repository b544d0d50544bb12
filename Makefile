# Each target does its own set-up in $(VENV). It needs Python 3.10 or later and a C++20 compiler.

PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
PYTEST_ARGS ?=
SIMULATOR_TESTS ?= tests/python/isa tests/python/race tests/python/sim

BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --no-compile
CXX_FILES := $(shell find src -name '*.cc' -o -name '*.h')
BUILD_INPUTS := pyproject.toml $(wildcard CMakeLists.txt cmake/*) $(CXX_FILES)
BUILT := $(VENV)/built.stamp
PACKAGE := $(VENV)/package.stamp
DEVELOPMENT := $(VENV)/development.stamp
PARALLEL := --numprocesses=auto --maxprocesses=8 --dist=worksteal
HAS_GPU := $(shell nvidia-smi -L 2>/dev/null | head -n 1 | grep ^GPU)

# pip leaves bytecode to the first import, which needs a small part of it.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-gpu test-sanitize docs wheel lint format clean

# With a GPU, the demo also runs a kernel on torch tensors.
demo: $(if $(HAS_GPU),$(DEVELOPMENT),$(PACKAGE))
	$(BIN)/python examples/demo.py

test: $(DEVELOPMENT)
	$(BIN)/python -m pytest $(PARALLEL) $(PYTEST_ARGS)

# One test at a time: some need the whole GPU.
test-gpu: $(DEVELOPMENT)
	$(BIN)/python -m pytest --tirx-gpu -rs $(PYTEST_ARGS)

# The simulator's tests under AddressSanitizer and UBSan, in an environment of their own. Python is
# not built with them, so they are preloaded, and that hides NVRTC's own libraries from it.
test-sanitize: SANITIZED := build/sanitize
test-sanitize:
	SKBUILD_CMAKE_DEFINE=TIRX_SYNC_SANITIZE=ON SKBUILD_INSTALL_STRIP=false \
	  $(MAKE) VENV=$(SANITIZED) $(SANITIZED)/development.stamp
	grep -q __asan_init $(SANITIZED)/lib/*/site-packages/tirx_sync/sim/lib/libtirx_sync_sim.so
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	  LD_LIBRARY_PATH="$$(realpath $(SANITIZED)/lib/*/site-packages/nvidia/cu13/lib)" \
	  ASAN_OPTIONS=detect_leaks=0:protect_shadow_gap=0 UBSAN_OPTIONS=print_stacktrace=1 \
	  $(SANITIZED)/bin/python -m pytest $(PARALLEL) --capture=sys --timeout=1800 \
	  $(SIMULATOR_TESTS) $(PYTEST_ARGS)

# The manual and the reference, in build/site. A broken link or a bare public name fails it.
docs: $(DEVELOPMENT)
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

# A wheel in dist/, for the oldest glibc that this machine can build for.
wheel: | $(VENV)/pyvenv.cfg
	$(INSTALL) auditwheel patchelf
	rm -rf build/wheel
	$(BIN)/python -m pip wheel --quiet --no-deps --wheel-dir build/wheel .
	PATH="$(abspath $(BIN)):$$PATH" .ci/repair-wheel build/wheel/*.whl dist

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

# The C++ is compiled here alone. The other two steps only add what the package requires.
$(BUILT): $(BUILD_INPUTS) | $(VENV)/pyvenv.cfg
	$(INSTALL) --no-deps --editable .
	$(BIN)/python -c 'import importlib.metadata as m; print(*m.requires("tirx-sync"), sep="\n")' \
	  > $(VENV)/requirements.txt
	touch $@

$(PACKAGE): $(BUILT)
	sed '/; extra == /d' $(VENV)/requirements.txt > $(VENV)/package.txt
	$(INSTALL) --requirement $(VENV)/package.txt
	touch $@

$(DEVELOPMENT): $(BUILT)
	sed 's/; extra == .*//' $(VENV)/requirements.txt > $(VENV)/development.txt
	$(INSTALL) --requirement $(VENV)/development.txt '$(TORCH)'
	touch $@ $(PACKAGE)
