# `make demo` and `make test` set up everything they need, in .venv.
# Choose otherwise with, for example, `make test PYTHON=python3.12 CUDA=cuda12`, or CUDA=none.

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# CUDA 13 needs driver 580 and compute capability 7.5 on every GPU. CUDA 12 needs 525 and 7.0.
ifndef CUDA
CUDA := $(shell nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null \
	| awk -F', *' '$$1 + 0 >= 525 && $$2 + 0 >= 7 { usable = 1; if ($$1 + 0 < 580 || $$2 + 0 < 7.5) old = 1 } \
		END { print !usable ? "none" : old ? "cuda12" : "cuda13" }')
endif

ifeq ($(filter cuda12 cuda13 none,$(CUDA)),)
$(error CUDA must be cuda12, cuda13 or none, not '$(CUDA)')
endif

ifneq ($(CUDA),none)
RUN_EXTRAS := [$(CUDA)]
DEV_EXTRAS := [dev,$(CUDA)]
else ifeq ($(shell uname -s),Linux)
# The tests compile the kernels even without a GPU. CuPy has no macOS build.
DEV_EXTRAS := [dev,nvrtc]
else
DEV_EXTRAS := [dev]
endif

# Where Dask's versions differ: graphs, layers, clusters and serialization. It needs no extra.
CORE_TESTS := cache_keys chain_clusters chains dependencies direct direct_channels distribute \
	explain expression_clusters expression_reading graph group_clusters inputs npy resident \
	shared_machines stats
OLDEST := build/oldest
OLDEST_DASK = $(shell sed -n 's/.*"dask\[array\]>=\([0-9.]*\)".*/\1/p' pyproject.toml)

.PHONY: demo test test-quick test-oldest check dev clean

demo: $(VENV)/.run-$(CUDA)
	$(BIN)/mgreduce demo

# Each process may start a cluster or a compiler of its own, so more than four gain little.
test: dev
	@command -v g++ >/dev/null || { echo "The kernel emulation tests need g++: install it." >&2; exit 1; }
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --dist loadfile $(PYTEST_ARGS)

# A little of every area, in about two minutes on two cores.
test-quick: override PYTEST_ARGS += -m "not slow"
test-quick: test

test-oldest: $(OLDEST)/.installed
	$(OLDEST)/bin/python -m pytest -n auto --maxprocesses 4 --dist loadfile -k "not leak_nothing" \
		$(CORE_TESTS:%=tests/test_%.py) $(PYTEST_ARGS)

check: dev
	PATH="$(abspath $(BIN)):$$PATH" ci/check

dev: $(VENV)/.dev-$(CUDA)

clean:
	rm -rf build dist .hypothesis .import_linter_cache .mypy_cache .pytest_cache .ruff_cache

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' \
		|| { echo "mgreduce needs Python 3.11 or later: name one with PYTHON=..." >&2; exit 1; }
	$(PYTHON) -m venv $(VENV)

$(OLDEST)/.installed: pyproject.toml
	oldest=$$($(PYTHON) ci/find_python.py oldest) && "$$oldest" -m venv --clear $(OLDEST)
	$(OLDEST)/bin/pip install --quiet --disable-pip-version-check --no-compile --editable . \
		dask==$(OLDEST_DASK) distributed==$(OLDEST_DASK) hypothesis pytest pytest-timeout pytest-xdist
	touch $@

# Two CuPy packages overwrite each other's files, so a change of CUDA starts from neither.
$(VENV)/.cuda-$(CUDA): | $(BIN)/pip
	$(if $(wildcard $(VENV)/.cuda-*),$(BIN)/pip uninstall --quiet --yes cupy-cuda12x cupy-cuda13x)
	rm -f $(VENV)/.cuda-*
	touch $@

$(VENV)/.run-$(CUDA): pyproject.toml $(VENV)/.cuda-$(CUDA)
	$(BIN)/pip install --quiet --disable-pip-version-check --editable ".$(RUN_EXTRAS)"
	touch $@

$(VENV)/.dev-$(CUDA): pyproject.toml $(VENV)/.cuda-$(CUDA)
	$(BIN)/pip install --quiet --disable-pip-version-check --no-compile --editable ".$(DEV_EXTRAS)"
	touch $@ $(VENV)/.run-$(CUDA)
