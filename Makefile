PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install $(PIP_FLAGS)
PYTEST := $(BIN)/python -m pytest --numprocesses auto --maxprocesses 16 --dist worksteal
# Ahead of the environment on PYTHONPATH, this folder replaces transformers with the oldest supported release.
OLDEST := $(abspath $(VENV))/oldest
# Likewise, libraries that the other tests must not find installed. A plain `pytest` does not collect these files.
LIBRARIES := $(abspath $(VENV))/libraries
LIBRARY_TESTS := tests/libraries/quantization.py tests/libraries/lm_eval_harness.py
OLDEST_TESTS := tests/oldest/versions.py tests/models tests/integrations tests/test_docs.py::test_python_blocks_run \
	tests/cli/test_loading.py tests/cli/training/test_resume.py tests/cli/training/test_processes.py \
	--ignore tests/integrations/trl $(addprefix --ignore tests/models/,test_fusion.py test_indexers_learn.py test_several_ranks.py \
		shared_prefix/test_benchmark.py shared_prefix/test_tree.py)
# Like the ignored files, these use no more of transformers than the cases that stay: kernels, all but one compiled model
# and one exported model, further mixers, options and shapes of trees, and signals and bad data under torchrun.
NEWEST_ONLY := triton or the_initialisation_holds_on_a_new_model_after_meta or the_compiler or compiled_mixers \
	or (compiled_graph and not gla-packed) or (several_packed_rows and True) or (test_export.py and not gla+cascade) \
	or (softmax and (test_trl.py or test_generation.py or test_assisted_decoding.py or test_packing.py)) \
	or (test_sparse_mixers.py and (wrong_guesses or greedy_generation or beam_search or shared_prefix_generation)) \
	or each_option_matches or wrapped_parts_carry or each_token_of_the_tree or (a_window_bounds and hybrid) \
	or (test_wrappers.py and (graph_break or fsdp2)) or three_slices or sigterm_to_one_process or a_broken_record_stops
# Plain GLA where the hybrid stays, but for one test of each way to generate.
NEWEST_ONLY += or ([gla- and (test_lora.py or test_trl.py or test_device_map.py or test_packing.py \
	or padding_equals or padded_row_continues or from_inference_mode or prefill_in_chunks or right_guesses \
	or every_way_of_decoding_starts or a_row_ended_early))
# The package's own bookkeeping of prefixes, and further sizes of trees.
NEWEST_ONLY += or (test_prefix_cache.py and not (a_chat_reads or beams_and_samples or frequencies or the_returned_cache)) \
	or (random_trees and ([1- or [64- or gla)) or longer_than_a_chunk
# Its own handling of folders and of divergence, and a mixer of the user's in shards.
NEWEST_ONLY += or divergence_keeps or paths_hold or overwriting_drops or leave_to_overwrite or a_run_killed \
	or data_that_has_moved or (each_format and again) or it_holds_in_shards
# Export, which uses transformers only for the output's class.
NEWEST_ONLY += or other-libraries or test_onnx.py or (test_exported_cache.py and not (a_full_cache or serves_only))
# All but one half precision for each family.
NEWEST_ONLY += or (half_precision_is_no_worse and not (bfloat16-qwen or autocast-kimi or autocast-falcon or mamba2))

.PHONY: setup demo test test-newest test-oldest test-libraries test-slow compile-all lint docs benchmark benchmark-page

setup: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --constraint constraints.txt --editable '.[test,lint]'
	touch $@

$(OLDEST)/.installed $(LIBRARIES)/.installed: $(abspath $(VENV))/%/.installed: tests/%/requirements.txt | setup
	rm -rf $(@D)
	$(INSTALL) --no-deps --target $(@D) --requirement $<
	touch $@

demo: setup
	$(BIN)/python scripts/demo.py

test: test-newest test-oldest test-libraries

test-newest: setup
	$(PYTEST)

# The environment's huggingface_hub announces a pytest plugin that the older one lacks.
test-oldest: $(OLDEST)/.installed
	PYTHONPATH=$(OLDEST) $(PYTEST) -p no:huggingface_hub -m 'not hub' -k 'not ($(NEWEST_ONLY))' $(OLDEST_TESTS)

# Offline, since bitsandbytes asks the Hub for a kernel when it is imported.
test-libraries: $(LIBRARIES)/.installed
	HF_HUB_OFFLINE=1 PYTHONPATH=$(LIBRARIES) $(BIN)/python -m pytest $(LIBRARY_TESTS) $(LIBRARY_FLAGS)

test-slow: setup
	$(PYTEST) --slow -m slow
	$(MAKE) test-libraries LIBRARY_FLAGS='--slow -m slow'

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
