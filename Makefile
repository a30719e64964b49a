PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
LOCK = $(BIN)/uv pip compile --universal --upgrade --no-header --no-annotate --quiet pyproject.toml

# stochtree and EconML have no builds for Python 3.15, so the comparisons get their own environment.
PEERS_PYTHON ?= python3.14
PEERS := build/peers

# NVIDIA's compiler, which needs no GPU; and the full CUDA runtime, which does.
GPU_COST := build/gpu-cost
DEVICE := build/device

# The tests' compiled programs. Every clone on a machine, CI's too, compiles only what has changed.
PROGRAMS ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/bayescate-tests

# XLA's compiler allocates heavily, and runs faster when glibc keeps freed memory for reuse.
MALLOC = GLIBC_TUNABLES=glibc.malloc.hugetlb=1:glibc.malloc.tcache_count=4000:glibc.malloc.top_pad=67108864:glibc.malloc.trim_threshold=1073741824:glibc.malloc.mxfast=0

# The two workers, and later runs, share compiled programs. Each worker takes consecutive tests,
# which tend to use the same programs, and one BLAS thread.
PYTEST = JAX_COMPILATION_CACHE_DIR=$(PROGRAMS) JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS=0.1 \
	$(MALLOC) OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist worksteal

.PHONY: demo test test-slow test-all lint docs figures peers benchmark gpu-cost device notebooks lock

demo: $(VENV)/.dev
	$(BIN)/python examples/demo.py build/demo.png

test: $(VENV)/.dev
	$(PYTEST) -m "not slow"

test-slow: $(VENV)/.dev
	$(PYTEST) -m slow

test-all: $(VENV)/.dev
	$(PYTEST)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: $(VENV)/.dev
	$(BIN)/sphinx-build --fail-on-warning --quiet docs build/docs

figures: $(VENV)/.dev
	$(BIN)/python docs/make_figures.py

peers: $(PEERS)/.installed

benchmark: peers
	$(PEERS)/bin/python benchmarks/speed.py

gpu-cost: $(GPU_COST)/.installed
	$(MALLOC) $(GPU_COST)/bin/python benchmarks/gpu_cost.py

device: $(DEVICE)/.installed
	$(DEVICE)/bin/python benchmarks/device.py

notebooks: $(VENV)/.notebooks
	$(BIN)/jupyter nbconvert --to notebook --execute --inplace --ExecutePreprocessor.record_timing=False notebooks/*.ipynb

lock: $(VENV)/.dev
	$(LOCK) --python-version 3.15 --group dev -o requirements/dev.txt
	$(LOCK) --python-version 3.15 --group notebooks -c requirements/dev.txt -o requirements/notebooks.txt
	$(LOCK) --python-version 3.15 --group gpu-cost -c requirements/dev.txt -o requirements/gpu-cost.txt
	$(LOCK) --python-version 3.14 --group peers -o requirements/peers.txt

$(VENV)/.dev: requirements/dev.txt pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet -r requirements/dev.txt -e .
	touch $@

$(VENV)/.notebooks: requirements/notebooks.txt $(VENV)/.dev
	$(BIN)/python -m pip install --quiet -r requirements/notebooks.txt
	touch $@

$(PEERS)/.installed: requirements/peers.txt
	$(PEERS_PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/python -m pip install --quiet --ignore-requires-python -r requirements/peers.txt -e .
	touch $@

$(GPU_COST)/.installed: requirements/gpu-cost.txt
	$(PYTHON) -m venv $(GPU_COST)
	$(GPU_COST)/bin/python -m pip install --quiet -r requirements/gpu-cost.txt -e .
	touch $@

$(DEVICE)/.installed: pyproject.toml
	$(PYTHON) -m venv $(DEVICE)
	$(DEVICE)/bin/python -m pip install --quiet --group device -e ".[cuda]"
	touch $@
