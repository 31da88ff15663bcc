# Every target sets up what it needs in $(VENV).
PYTHON ?= python3
VENV ?= .venv
# pip arguments that install torch, for instance with the index of a CPU-only build.
TORCH ?= torch==2.13.0
# An interpreter that has vLLM's CPU build, for `make bench-peers` to compare with.
VLLM ?=
# pip arguments that describe the GPU machine to `make gpu-wheels`, such as --python-version 3.12.
WHEELS_FOR ?=

BIN := $(VENV)/bin
# Two processes of one thread each: tiny models gain nothing from more threads.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist loadfile --durations 10

.PHONY: demo test test-matrix test-integration lint mutants release-tests bench bench-peers bench-avx2 bench-workloads bench-likelihood bench-images bench-pipeline bench-paging bench-updates bench-parallel bench-server gpu-check gpu-check-tests gpu-check-benchmark gpu-pillow gpu-wheels

demo: $(VENV)/.runtime
	@$(BIN)/raylora demo

test: $(VENV)/.dev
	$(PYTEST) tests/unit

test-matrix: $(VENV)/.dev
	$(PYTEST) --dist load --every-mix tests/unit/engine/scheduling/test_families.py tests/unit/engine/test_batch_invariance.py
	$(PYTEST) --every-mix tests/integration/parallel/test_exact.py -k every_mix

test-integration: $(VENV)/.dev
	$(PYTEST) tests/integration tests/gpu

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

mutants: $(VENV)/.dev
	$(BIN)/python -m tests.mutants

release-tests: $(VENV)/.dev
	$(BIN)/python -m release_tests run

BENCH = $(BIN)/python -m benchmarks.cpu $(if $(VLLM),--vllm $(VLLM))

bench: $(VENV)/.bench
	$(BENCH) --skip peft --json reports/cpu.json

bench-peers: $(VENV)/.bench
	$(BENCH) generate embed --json reports/peers.json
	$(BIN)/python -m benchmarks.chart reports/peers.json reports/throughput.png

bench-avx2: $(VENV)/.bench
	$(BENCH) generate embed --avx2 --skip peft --skip int8 --json reports/avx2.json

bench-workloads: $(VENV)/.bench
	$(BENCH) tenants sweep hybrid experts --skip before --json reports/workloads.json

bench-likelihood: $(VENV)/.dev
	$(BIN)/python -m benchmarks.likelihood

bench-images: $(VENV)/.dev
	$(BIN)/python -m benchmarks.images

bench-pipeline: $(VENV)/.dev
	$(BIN)/python -m benchmarks.pipeline

bench-paging: $(VENV)/.dev
	$(BIN)/python -m benchmarks.paging

bench-updates: $(VENV)/.dev
	$(BIN)/python -m benchmarks.updates
	$(BIN)/python -m benchmarks.engine_pool

bench-parallel: $(VENV)/.dev
	$(BIN)/python -m benchmarks.parallel

bench-server: $(VENV)/.dev
	$(BIN)/python -m benchmarks.server

# Installs nothing, so that it runs on a GPU machine with no network.
GPU_PYTHON = PYTHONPATH="$$(printf '%s:' $(abspath $(wildcard .whl/*-none-any.whl) .whl/unpacked) $(CURDIR))$$PYTHONPATH" \
	$(if $(wildcard $(VENV)/.dev),$(BIN)/python,$(PYTHON))
GPU_CHECK = $(GPU_PYTHON) -m benchmarks.gpu_check

gpu-check: gpu-pillow
	$(GPU_CHECK)

gpu-check-tests gpu-check-benchmark: gpu-check-%: gpu-pillow
	$(GPU_CHECK) --only $* --output $@.json

# Pillow is compiled, so it cannot be imported from its wheel.
gpu-pillow:
	@$(GPU_PYTHON) -c 'import PIL' 2>/dev/null || \
		$(GPU_PYTHON) -m pip install --quiet --no-index --find-links .whl --target .whl/unpacked pillow

# The small packages that such a machine may lack. gpu-check imports them from .whl/.
gpu-wheels:
	$(PYTHON) -m pip download --quiet --no-deps --only-binary :all: $(WHEELS_FOR) --dest .whl cachetools pillow sortedcontainers

$(VENV)/.runtime: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet $(TORCH)
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.dev: $(VENV)/.runtime
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

$(VENV)/.bench: $(VENV)/.dev
	$(BIN)/pip install --quiet --editable '.[bench]'
	touch $@
