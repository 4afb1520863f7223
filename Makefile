PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest --numprocesses auto --maxprocesses 16 --dist worksteal
# Ahead of the environment on PYTHONPATH, this folder replaces transformers with the oldest supported release.
OLDEST := $(abspath $(VENV))/oldest

.PHONY: setup demo test test-newest test-oldest compile-all lint benchmark benchmark-page

setup: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --constraint constraints.txt --editable '.[test,lint]'
	touch $@

$(OLDEST)/.installed: tests/oldest/requirements.txt | setup
	rm -rf $(OLDEST)
	$(BIN)/python -m pip install --no-deps --target $(OLDEST) --requirement $<
	touch $@

demo: setup
	$(BIN)/python scripts/demo.py

test: test-newest test-oldest

test-newest: setup
	$(PYTEST)

# The environment's huggingface_hub announces a pytest plugin that the older one lacks.
test-oldest: $(OLDEST)/.installed
	PYTHONPATH=$(OLDEST) $(PYTEST) -p no:huggingface_hub -m 'not hub' \
		tests/oldest/versions.py tests/models tests/cli/test_loading.py tests/cli/training/test_resume.py \
		tests/cli/training/test_processes.py

compile-all: setup
	$(BIN)/python -m tests.ops.compile_all $(ONLY)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: setup
	$(BIN)/python -m benchmarks $(SUITES)

benchmark-page: setup
	$(BIN)/python -m benchmarks --page $(RUN)
