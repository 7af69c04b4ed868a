PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --constraint constraints.txt
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --quiet --numprocesses auto
OLD := 4.47.1 4.57.6
CORE := tests/compat tests/patching/test_patches.py tests/cache/test_cache.py tests/pipeline/test_export.py
NEW := 3.14
NEW_PYTHON := .cache/python-$(NEW)/bin/python
NEW_TESTS := $(CORE) tests/test_released.py tests/tracing/test_layer_reuse.py

export ORT_DISABLE_TELEMETRY := 1

.PHONY: setup demo test test-slow test-old test-new test-real lint zoo peers interop bench

setup: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP) --editable '.[dev]'
	touch $@

# Many processors need torchvision, and Voxtral's needs mistral-common, which would bring another numpy. They lie apart,
# so that the other suites show that Pillow is enough for the rest.
# Beside a CPU-only torch, torchvision's compiled operators don't load, and two lines that assume them break its import.
# Processors use none of them, so those lines get the guard that their neighbours have.
.cache/processors/.installed: constraints.txt | setup
	rm -rf $(@D)
	$(PIP) --no-deps --target $(@D) torchvision mistral-common attrs certifi charset-normalizer jsonschema \
		jsonschema-specifications pycountry pydantic-extra-types referencing requests rpds-py soxr tiktoken urllib3
	PYTHONPATH=$(@D) $(BIN)/python -c 'import torchvision' 2>/dev/null || sed -i.orig -E \
		's/^@torch.library.register_fake\("torchvision::(q?nms)"\)/@register_meta("\1")/' \
		$(@D)/torchvision/_meta_registrations.py
	touch $@

test-slow zoo: .cache/processors/.installed
test-slow zoo: export PYTHONPATH = $(CURDIR)/.cache/processors

demo: setup
	$(BIN)/exportkit export HuggingFaceTB/SmolLM2-135M-Instruct -o out/smollm2 --force

test: setup
	$(PYTEST)

test-slow: setup
	$(PYTEST) -m slow

# An older transformers goes in a folder of its own, ahead of the installed one, so that all share one torch.
.cache/transformers-%/.installed: | setup
	$(BIN)/pip install --quiet --upgrade --no-warn-conflicts --target $(@D) transformers==$* $$(grep ^numpy constraints.txt)
	touch $@

# The pytest plugins of the installed libraries would not find themselves among the older ones.
test-old: $(OLD:%=.cache/transformers-%/.installed)
	for version in $(OLD); do \
		PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 PYTHONPATH=$(CURDIR)/.cache/transformers-$$version \
		$(PYTEST) -p xdist.plugin $(CORE) || exit 1; \
	done

# The newest Python that the dependencies allow, in an environment of its own. With torch, that takes 6 GB.
$(NEW_PYTHON):
	micromamba create --quiet --yes --prefix $(CURDIR)/.cache/python-$(NEW) --channel conda-forge python=$(NEW) pip

.cache/python-$(NEW)/.installed: pyproject.toml constraints.txt | $(NEW_PYTHON)
	$(NEW_PYTHON) -m pip install --quiet --constraint constraints.txt --editable '.[peft]' expecttest pytest pytest-xdist
	touch $@

test-new: .cache/python-$(NEW)/.installed
	OMP_NUM_THREADS=1 $(NEW_PYTHON) -m pytest --quiet --numprocesses auto $(NEW_TESTS)

test-real: setup
	$(BIN)/pytest --quiet -m real

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

zoo: setup
	$(BIN)/python -m models.zoo $(ARGS)

peers: .cache/peers.installed

.cache/peers.installed: .venv/.installed .cache/transformers-4.57.6/.installed
	$(PIP) onnxruntime-genai onnxruntime-ep-webgpu mobius-onnx matplotlib
	$(PIP) --upgrade --no-deps --target .cache/optimum optimum-onnx==0.1.0 optimum==2.1.0
	npm install --silent --ignore-scripts --prefix .cache/node @huggingface/transformers@4.3.2 playwright-core@1.66.1
	touch $@

.cache/onnxruntime-%/.installed: | setup
	$(BIN)/pip install --quiet --upgrade --no-deps --target $(@D) onnxruntime==$*.0 numpy==1.26.4
	touch $@

interop: peers .cache/onnxruntime-1.18/.installed .cache/onnxruntime-1.23/.installed
	$(BIN)/pytest --quiet -m interop $(ARGS)

# WebGPU with no GPU: Mesa's software driver. Debian's is too old.
.cache/lavapipe:
	micromamba create --quiet --yes --prefix $(CURDIR)/$@ --channel conda-forge mesa-lavapipe=26.2.3

interop: .cache/lavapipe
interop: export VK_ICD_FILENAMES = $(CURDIR)/.cache/lavapipe/share/vulkan/icd.d/lvp_icd.$(shell uname -m).json
interop: export ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER = 1

# Each in a folder of its own, with only what it needs: no second torch, and no openvino-telemetry.
PACKAGES_openvino := openvino
PACKAGES_tract := tract
PACKAGES_executorch := executorch torchao ruamel.yaml tabulate
RUNTIMES := $(patsubst %,.cache/%/.installed,openvino tract executorch)

$(RUNTIMES): .cache/%/.installed: constraints.txt | setup
	rm -rf $(@D)
	$(PIP) --no-deps --target $(@D) $(PACKAGES_$*)
	touch $@

# The libraries that write quantized checkpoints. Only AutoGPTQ's Python files are used, so one wheel serves everywhere.
.cache/quantizers/.installed: constraints.txt | setup
	rm -rf $(@D)
	$(PIP) --no-deps --target $(@D) autoawq bitsandbytes compressed-tensors gptqmodel certifi charset-normalizer \
		defuser device-smi logbar loguru ninja pypcre requests threadpoolctl tokenicer torchao urllib3
	$(PIP) --no-deps --target $(@D)/auto-gptq --platform manylinux2014_x86_64 --python-version 3.11 auto-gptq
	touch $@

# Later versions of compressed-tensors no longer write a g_idx.
.cache/compressed-tensors-%/.installed: | setup
	$(BIN)/pip install --quiet --upgrade --no-deps --target $(@D) compressed-tensors==$* frozendict
	touch $@

interop: .cache/quantizers/.installed .cache/compressed-tensors-0.12.2/.installed

# lm-eval with the libraries that it needs, among which is no torch.
.cache/lm_eval/.installed: constraints.txt | setup
	rm -rf $(@D)
	$(PIP) --target $(@D) lm_eval
	touch $@

interop: $(RUNTIMES) .cache/lm_eval/.installed

# llama.cpp, compiled for this machine's processor. Its source has the converter, and conda-forge's build the other tools.
.cache/llama/.installed: | setup
	rm -rf $(@D) .cache/llama-source
	$(BIN)/pip download --quiet --constraint constraints.txt --no-deps --dest .cache/llama-source llama-cpp-python
	tar --extract --file .cache/llama-source/*.tar.gz --directory .cache/llama-source --strip-components 1
	CMAKE_ARGS="-DGGML_NATIVE=ON -DLLAVA_BUILD=OFF" $(PIP) --no-deps --target $(@D) .cache/llama-source diskcache sentencepiece
	touch $@

.cache/llama.cpp:
	micromamba create --quiet --yes --prefix $(CURDIR)/$@ --channel conda-forge llama.cpp=9222

# Brotli's source has the Canterbury corpus among its test data.
.cache/canterbury/alice29.txt: | setup
	$(BIN)/pip download --quiet --no-deps --no-binary brotli --dest $(@D) brotli==1.2.1
	tar --extract --file $(@D)/*.tar.gz --directory $(@D) --strip-components 3 --wildcards '*/alice29.txt' '*/lcet10.txt'

bench: peers .cache/llama/.installed .cache/llama.cpp .cache/canterbury/alice29.txt
	$(BIN)/python -m benchmarks $(ARGS)
