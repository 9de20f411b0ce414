PYTHON ?= python3
BIN := .venv/bin
PARALLEL := --numprocesses 2 --dist loadfile

.PHONY: demo test test-oldest lint benchmarks gpu-check

demo: .venv/installed
	$(BIN)/python examples/demo.py

test: .venv/installed-dev
	$(BIN)/pytest $(PARALLEL)

# The tests of the models on the oldest transformers that setup.cfg allows.
OLDEST_TESTS := tokenizer embedding models mlm_heads pipelines stored_checkpoints pretrain recovery aligned_model trainer_overrides
test-oldest: .venv/installed-oldest
	PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 PYTHONPATH=$(CURDIR)/.venv/oldest $(BIN)/pytest -p xdist $(PARALLEL) \
		$(wildcard $(OLDEST_TESTS:%=tests/*/test_%.py))

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# The benchmarks import the examples and the literal encoder of the tests. FLAGS selects sections of a script.
BENCHMARKS ?= pretraining speed scale vectors alignment papers
benchmarks: .venv/installed-benchmarks
	for name in $(BENCHMARKS); do PYTHONPATH=examples:tests $(BIN)/python benchmarks/$$name.py $(FLAGS) || exit; done

# This installs nothing, so that it needs no network: PYTHON must have the package's dependencies and pytest.
gpu-check: PYTHON = $(or $(wildcard $(BIN)/python),python3)
gpu-check:
	PYTHONPATH=$(CURDIR)/src:$(CURDIR)/tests:$$PYTHONPATH $(PYTHON) benchmarks/gpu.py $(FLAGS)

.venv/installed: setup.cfg constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

.venv/installed-benchmarks: .venv/installed-dev
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[benchmarks]'
	touch $@

.venv/installed-oldest: .venv/installed-dev
	$(BIN)/pip install --quiet --upgrade --no-warn-conflicts --target .venv/oldest 'transformers==5.17.*'
	touch $@
