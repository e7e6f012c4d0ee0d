PYTHON ?= python3
BIN := .venv/bin
PEERS := .venv-peers/bin
# Where a machine caps OpenBLAS, that would slow distrt's side of a comparison alone.
UNCAPPED := env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE -u OPENBLAS_NUM_THREADS

.PHONY: run test lint test-peers bench soak test-gpu bench-gpu

run: .venv/has-package
	$(BIN)/python examples/train_gpt.py $(ARGS)

test: .venv/has-test .venv/has-test-cuda
	$(BIN)/pytest -q -m "not gpu" $(ARGS)

lint: .venv/has-test .venv/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p distrt
	$(BIN)/lint-imports --no-logo

test-peers: .venv-peers/ready
	$(PEERS)/pytest -q peer_tests $(ARGS)

bench: .venv-peers/ready
	$(UNCAPPED) $(PEERS)/python benchmarks/run.py $(ARGS)

soak: .venv/has-package
	$(BIN)/python benchmarks/soak.py $(ARGS)

# These two install nothing, so that they work offline: PYTHON must have CuPy, nvmath, pytest and
# distrt's dependencies, and torch for the benchmark.
test-gpu:
	PYTHONPATH=$(CURDIR):$(PYTHONPATH) $(PYTHON) -m pytest -q -m gpu tests/gpu $(ARGS)

bench-gpu:
	PYTHONPATH=$(CURDIR):$(PYTHONPATH) $(PYTHON) benchmarks/gpu.py $(ARGS)

.venv/has-package: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -e .
	touch $@

.venv/has-%: .venv/has-package
	$(BIN)/pip install -q -e '.[$*]'
	touch $@

.venv-peers/ready: pyproject.toml peer_tests/requirements.txt
	$(PYTHON) -m venv .venv-peers
	$(PEERS)/pip install -q -e '.[test]' -r peer_tests/requirements.txt
	touch $@
