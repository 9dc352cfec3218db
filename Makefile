PYTHON ?= python3
TORCH := torch==2.13.0+cpu
TORCH_INDEX ?= https://download.pytorch.org/whl/cpu
BIN := .venv/bin
READY := .venv/.installed
BENCH := .venv/.benchmarks
VLLM := .venv-vllm
OLD := .venv-torch210
NEW := .venv-torch214
CONDA ?= micromamba
PYTEST := $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder
SELECTED ?= -m 'not thorough'
CXX_SOURCES = $(shell find catlass_templates csrc tests torch_npu_inductor \
	-name '*.h' -o -name '*.hpp' -o -name '*.cpp')

.PHONY: run test test-selected test-thorough test-all test-quick vllm test-vllm test-torch-2.10 test-torch-2.14 lint types bench bench-all bench-vllm format

# torch_npu's allocator warns of its own padding, in C++.
run: $(READY)
	@TORCH_CPP_LOG_LEVEL=ERROR $(BIN)/python -u examples/first_run.py

test: lint types test-selected

test-selected: $(READY)
	$(PYTEST) $(SELECTED)

# The rest: most kernels for Ascend 950, the longer property tests, whole programs and mutants.
test-thorough: $(READY)
	$(PYTEST) -m thorough

test-all: lint types
	$(PYTEST)

# The tests that build few kernels.
test-quick: lint types
	$(PYTEST) tests/test_layout.py tests/test_docs.py tests/device \
		tests/cli/test_shapes.py tests/kernels/test_templates.py tests/kernels/test_cost_model.py \
		tests/inductor/test_lowering.py tests/inductor/test_modes.py tests/tuning \
		--ignore tests/tuning/test_tuner.py --ignore tests/tuning/test_search.py

# vllm-ascend writes to the home folder and to the working one.
IN_VLLM = mkdir -p $(VLLM)/home; export XDG_CACHE_HOME="$${XDG_CACHE_HOME:-$$HOME/.cache}"; \
	cd $(VLLM)/home && PYTHONDONTWRITEBYTECODE= HOME="$$PWD" VLLM_CACHE_ROOT="$$PWD/cache" ../bin/python

vllm: $(VLLM)/.installed
	$(IN_VLLM) ../../examples/vllm_generate.py

bench-vllm: $(VLLM)/.installed
	$(IN_VLLM) ../../benchmarks/time_vllm.py $(OPTIONS)

VLLM_TESTS ?= tests/serving
test-vllm: $(VLLM)/.installed
	PYTHONDONTWRITEBYTECODE= $(VLLM)/bin/python -m pytest $(VLLM_TESTS)

test-torch-2.10: $(OLD)/.installed
	$(OLD)/bin/python -m pytest tests/test_older_release.py tests/eager tests/tuning/test_tuning_file.py \
		tests/loss/test_log_probs.py \
		--ignore tests/eager/test_custom_operators.py --ignore tests/eager/test_training.py

NEW_TESTS ?= tests/eager tests/inductor tests/loss/test_compiled.py tests/loss/test_log_probs.py \
	tests/decoding tests/comparison tests/workbench/test_autotune.py
test-torch-2.14: $(NEW)/.installed
	$(NEW)/bin/python -m pytest -n 2 --dist loadfile --no-loadscope-reorder $(SELECTED) $(NEW_TESTS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(CXX_SOURCES)
	$(BIN)/lint-imports

types: $(READY)
	$(BIN)/mypy

# The README's figures.
bench: $(BENCH)
	$(BIN)/python benchmarks/bench_steps.py "fine-tune Qwen3-8B" "checkpointed Qwen3" "LoRA"
	$(BIN)/python benchmarks/bench_vendor.py
	$(MAKE) bench-vllm

# A benchmark that reads the simulator's counters or clock runs on it, also where there is a card.
bench-all: $(BENCH)
	@set -e; for script in benchmarks/bench_*.py; do echo "== $$script"; \
	on=$$(grep -qE 'torch_npu_inductor.simulator|SIM_|timing.only' $$script && echo on || true); \
	NPU_INDUCTOR_SIMULATOR=$${on:-$$NPU_INDUCTOR_SIMULATOR} $(BIN)/python $$script; done

format: $(READY)
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CXX_SOURCES)

# torch_npu cannot load beside PyPI's torch, a CUDA build. pip's own index may have the CPU one.
# pip would compile on one core. Some packages have files for a newer Python, which do not compile.
$(READY): pyproject.toml setup.py torch_npu_inductor.pth
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --no-deps '$(TORCH)' 2>/dev/null || \
		$(BIN)/pip install --no-compile --no-deps '$(TORCH)' --index-url $(TORCH_INDEX)
	$(BIN)/pip install --quiet --no-compile --editable '.[dev]'
	$(BIN)/python -m compileall -qq -j 0 -x '/tests?/' .venv/lib || true
	$(BIN)/python -m compileall -q catlass_templates torch_npu_inductor
	touch $@

$(BENCH): $(READY)
	$(BIN)/pip install --quiet --editable '.[benchmarks]'
	touch $@

# vLLM needs other releases of transformers and numpy. All else, torch included, comes from .venv.
# vllm-ascend expects vLLM built for no device, which is its wheel without the CUDA extensions.
# Little of all this is ever imported, so that is compiled as it is used.
$(VLLM)/.installed: environments/vllm/requirements.txt environments/vllm/without-dependencies.txt | $(READY)
	$(BIN)/python -m venv --clear $(VLLM)
	$(BIN)/python environments/link.py $(VLLM)
	$(VLLM)/bin/pip install --quiet --no-compile --only-binary :all: -r environments/vllm/requirements.txt
	$(VLLM)/bin/pip install --quiet --no-compile --no-deps -r environments/vllm/without-dependencies.txt
	find $(VLLM)/lib/*/site-packages/vllm -name '*.so' -delete
	$(BIN)/hf download --quiet HuggingFaceTB/SmolLM2-135M-Instruct \
		--include '*.json' --include '*.txt' --include model.safetensors
	touch $@

# Other releases of torch. conda-forge has their CPU builds, each for some Pythons.
$(OLD)/.installed: FROM_CONDA = python=3.11 pytorch-cpu=2.10
$(OLD)/.installed: TORCH_NPU = 2.10.0.post4
$(NEW)/.installed: FROM_CONDA = python=3.13 pytorch-cpu=2.14
$(NEW)/.installed: TORCH_NPU = 2.14.0
$(NEW)/.installed: TO_COMPILE = peft pytest-xdist transformers triton
$(NEW)/.installed: AT_START = without_hccl
$(OLD)/.installed $(NEW)/.installed: pyproject.toml setup.py torch_npu_inductor.pth
	rm -rf $(@D)
	$(CONDA) create --quiet --yes --prefix $(CURDIR)/$(@D) --override-channels --channel conda-forge \
		$(FROM_CONDA) pip
	$(@D)/bin/python environments/requirements.py > $(@D)/requirements.txt
	$(@D)/bin/pip install --quiet -r $(@D)/requirements.txt $(TO_COMPILE)
	$(@D)/bin/pip install --quiet --no-deps torch-npu==$(TORCH_NPU) --editable .
	$(if $(AT_START),printf '%s\n' $(CURDIR)/environments 'import $(AT_START)' > $(@D)/lib/python3.13/site-packages/with_conda.pth)
	touch $@
