PYTHON ?= python3
BIN := .venv/bin
PEERS := .venv-peers/bin
# Python compiles what is imported, which is a small part of what is installed.
INSTALL := pip install -q --no-compile
# Or each of the many processes that Ray starts would compile its imports again, for seconds.
unexport PYTHONDONTWRITEBYTECODE
# tests/conftest.py makes the groups and puts them in order.
SUITE := $(BIN)/pytest -q -n 2 --dist loadgroup --no-loadscope-reorder --durations 25
# Where a machine caps OpenBLAS, that would slow distrt's side of a comparison alone.
UNCAPPED := env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE -u OPENBLAS_NUM_THREADS

.PHONY: run test test-cuda lint test-peers bench soak test-gpu bench-gpu

run: .venv/has-package
	$(BIN)/python examples/train_gpt.py $(ARGS)

test: .venv/has-test
	$(SUITE) -m "not gpu and not slow" $(ARGS)

# The import fails where the tests that need these packages would only be skipped.
test-cuda: .venv/has-test .venv/has-test-cuda
	$(BIN)/python -c 'import cupy_backends.cuda.libs.nvrtc, nvmath, ray.data, ray.serve, ray.tune'
	$(SUITE) -m "not gpu and not rehearsal and not long" $(or $(ARGS),-p support.kernel_coverage)

lint: .venv/has-test .venv/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p distrt
	$(BIN)/lint-imports --no-logo

test-peers: .venv-peers/ready
	$(PEERS)/pytest -q peer_tests $(ARGS)

bench: .venv-peers/has-bench
	$(UNCAPPED) $(PEERS)/python benchmarks/run.py $(ARGS)

soak: .venv/has-package
	$(BIN)/python benchmarks/soak.py $(ARGS)

# These two install nothing, so that they work offline: PYTHON must have CuPy, nvmath, pytest and
# distrt's dependencies, and torch and transformers for the benchmark.
test-gpu:
	PYTHONPATH=$(CURDIR):$(PYTHONPATH) $(PYTHON) -m pytest -q -rfEs -m gpu tests/gpu $(ARGS)

bench-gpu:
	PYTHONPATH=$(CURDIR):$(PYTHONPATH) $(PYTHON) benchmarks/gpu.py $(ARGS)

.venv/pyvenv.cfg:
	$(PYTHON) -m venv .venv

.venv/has-package: pyproject.toml | .venv/pyvenv.cfg
	$(BIN)/$(INSTALL) -e .
	touch $@

# pip needs over a minute to match the versions of the tests' S3 packages, and uv a few seconds.
.venv/bin/uv: | .venv/pyvenv.cfg
	$(BIN)/$(INSTALL) uv

.venv/has-%: pyproject.toml | .venv/bin/uv
	$(BIN)/uv pip install -q --python $(BIN)/python -e '.[$*]'
	touch $@ .venv/has-package

.venv-peers/ready: pyproject.toml peer_tests/requirements.txt
	$(PYTHON) -m venv .venv-peers
	$(PEERS)/$(INSTALL) -e '.[test]' -r peer_tests/requirements.txt
	touch $@

.venv-peers/has-bench: .venv-peers/ready benchmarks/requirements.txt
	$(PEERS)/$(INSTALL) -r benchmarks/requirements.txt
	touch $@
