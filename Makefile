PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install $(PIP_FLAGS)
PYTEST := $(BIN)/python -m pytest --numprocesses auto --maxprocesses 16 --dist worksteal
# Ahead of the environment on PYTHONPATH, this folder replaces transformers with the oldest supported release.
OLDEST := $(abspath $(VENV))/oldest
OLDEST_TESTS := tests/oldest/versions.py tests/models tests/test_docs.py tests/cli/test_loading.py \
	tests/cli/training/test_resume.py tests/cli/training/test_processes.py
# Slow cases that use no more of transformers than those which stay: kernels, and all but one compiled model, one exported
# model, one initialisation after the meta device and one kind of slices.
NEWEST_ONLY := triton or the_initialisation_holds_on_a_new_model_after_meta or compiled_steps or the_compiler or (compiled_graph and not gla-dense) \
	or (several_packed_rows and True) or (test_export.py and not gla+cascade) \
	or (test_several_ranks.py and (slices_have or own_prefix_tree)) or three_slices or (slices_of_the_batch and alone)

.PHONY: setup demo test test-newest test-oldest test-slow compile-all lint docs benchmark benchmark-page

setup: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --constraint constraints.txt --editable '.[test,lint]'
	touch $@

$(OLDEST)/.installed: tests/oldest/requirements.txt | setup
	rm -rf $(OLDEST)
	$(INSTALL) --no-deps --target $(OLDEST) --requirement $<
	touch $@

demo: setup
	$(BIN)/python scripts/demo.py

test: test-newest test-oldest

test-newest: setup
	$(PYTEST)

# The environment's huggingface_hub announces a pytest plugin that the older one lacks.
test-oldest: $(OLDEST)/.installed
	PYTHONPATH=$(OLDEST) $(PYTEST) -p no:huggingface_hub -m 'not hub' -k 'not ($(NEWEST_ONLY))' $(OLDEST_TESTS)

test-slow: setup
	$(PYTEST) --slow -m slow

compile-all: setup
	$(BIN)/python -m tests.ops.compile_all $(ONLY)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: setup
	$(BIN)/python -m docs.make_api

benchmark: setup
	$(BIN)/python -m benchmarks $(SUITES)

benchmark-page: setup
	$(BIN)/python -m benchmarks --page $(RUN)
