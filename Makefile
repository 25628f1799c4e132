PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
NATIVE := CMakeLists.txt $(shell find csrc bench/native -type f)
# A file's tests share its fixtures and processes. Idle OpenMP threads must not spin on a busy core.
PYTEST := OMP_WAIT_POLICY=PASSIVE $(BIN)/python -m pytest -n auto --maxprocesses 8 --dist loadfile
BUILD := --quiet --no-build-isolation --no-deps --config-settings=build-dir=build/python \
  --config-settings=cmake.define.KVPOOL_BENCH=ON
CXX_FILES = $(shell git ls-files --cached --others --exclude-standard '*.h' '*.cpp' '*.cu')

.PHONY: setup demo test test-strict test-cpp test-engines test-vllm test-vllm-whole test-vllm-scheduler test-sglang test-vllm-nixl test-vllm-mooncake test-vllm-upstream vllm-contract soak-sglang test-packaging test-transformers-oldest lint format bench bench-vllm bench-vllm-chats bench-hits bench-kernels engines engines-wheel gpu-check clean

setup: $(VENV)/.built

$(VENV)/.installed: requirements-dev.txt requirements-nixl.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet -r requirements-dev.txt
	$(BIN)/python -m pip install --quiet --no-deps -r requirements-nixl.txt
	touch $@

$(VENV)/.built: $(VENV)/.installed pyproject.toml $(NATIVE)
	@echo "Building kvpool's native modules (about two minutes the first time)"
	$(BIN)/python -m pip install $(BUILD) --editable .
	cp build/python/csrc/bindings/_native.pyi src/kvpool # for mypy and editors
	touch $@

demo: setup
	$(BIN)/kvpool replay

test: setup
	$(PYTEST)

test-strict: setup
	KVPOOL_STRICT=1 $(PYTEST) --quiet -m "not ignores_strict"

# The engines run offline, each in its own environment, on a wheel of this tree.
engines-wheel: setup engines
	rm -rf build/wheel
	$(BIN)/python -m pip wheel $(BUILD) --wheel-dir build/wheel .
	set -e; for engine in vllm sglang; do \
	  tools/engines/python $$engine -m pip install --quiet --no-index --no-deps --force-reinstall build/wheel/*.whl; \
	done

# Three parts, the longest first, so that `make --jobs 2` keeps two cores busy.
test-engines: test-vllm test-sglang
test-vllm: test-vllm-whole test-vllm-scheduler
WHOLE_VLLM := $(wildcard tests/engines/vllm_/test_whole_engine*.py) tests/engines/vllm_/test_vllm_serve.py

test-vllm-whole: engines-wheel $(VENV)/.model
	tools/engines/python vllm -m pytest $(WHOLE_VLLM)

test-vllm-scheduler: engines-wheel $(VENV)/.model
	tools/engines/python vllm -m pytest tests/engines/vllm_ $(addprefix --ignore=,$(WHOLE_VLLM))

test-sglang: engines-wheel $(VENV)/.model
	tools/engines/python sglang -m pytest tests/engines/sglang_

$(VENV)/.model: $(VENV)/.installed
	$(BIN)/hf download --quiet HuggingFaceTB/SmolLM2-135M-Instruct \
	  --include '*.json' --include '*.txt' --include '*.safetensors'
	touch $@

# Too slow for CI: pairs of `vllm serve` with KV crossing between them.
test-vllm-nixl: engines-wheel
	tools/engines/python vllm -m pytest tests/engines/vllm_/nixl_pair.py

# Too slow for CI: whole engines that share KV through Mooncake's real store.
test-vllm-mooncake: engines-wheel
	tools/engines/python vllm -m pytest tests/engines/vllm_/mooncake_store.py

# vLLM's own scheduler tests, on kvpool's schedulers. SOURCE is its unpacked sdist.
test-vllm-upstream: engines-wheel
	tools/engines/python vllm -m tools.engines.vllm.rig.upstream "$(SOURCE)"

# What has moved in a release of vLLM: the newest, or VERSION, which may be a source folder too.
vllm-contract:
	$(PYTHON) -m tools.engines.vllm.contract $(VERSION)

# Random traffic in every set-up of SGLang that the watcher is known to follow.
soak-sglang: engines-wheel
	KVPOOL_SOAK=$(or $(REQUESTS),100) tools/engines/python sglang -m pytest -s \
	  tests/engines/sglang_/test_random_traffic.py

# The oldest transformers that the extra allows, ahead of the newest, which $(VENV) has. Plugins are
# named, since those that $(VENV) declares may be missing from the older packages.
test-transformers-oldest: setup
	rm -rf build/transformers-oldest
	$(BIN)/python -m pip install --quiet --target build/transformers-oldest transformers==5.17.0
	PYTHONPATH=build/transformers-oldest PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(PYTEST) -p xdist.plugin \
	  --quiet tests/transformers_

test-packaging: setup
	.ci/packaging

# The core, the kernels' bodies and the stream logic under ASan and UBSan, the example against an
# installed kvpool, and the threads under TSan, which cannot map its shadow at every random address.
test-cpp:
	cmake -S . -B build/asan -DKVPOOL_TESTS=ON -DKVPOOL_SANITIZE=address,undefined -DCMAKE_CXX_FLAGS="-O1 -g1"
	cmake --build build/asan --parallel $(shell nproc)
	ctest --test-dir build/asan --output-on-failure
	cmake --install build/asan --prefix "$(CURDIR)/build/installed"
	cmake -S examples/cpp -B build/example -DCMAKE_PREFIX_PATH="$(CURDIR)/build/installed"
	cmake --build build/example
	build/example/scheduler
	build/example/hybrid
	cmake -S . -B build/tsan -DKVPOOL_TESTS=ON -DKVPOOL_SANITIZE=thread -DCMAKE_CXX_FLAGS=-g1
	cmake --build build/tsan --parallel $(shell nproc) --target kvpool_threads
	$$(setarch -R true 2>/dev/null && echo setarch -R) build/tsan/tests/cpp/kvpool_threads

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	$(BIN)/mypy

format: setup
	$(BIN)/ruff check --fix --quiet .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CXX_FILES)

# Beside vLLM and SGLang, if `make engines` has installed them. Options: make bench ARGS=--help
bench: setup
	$(BIN)/python -m bench.compare $(ARGS)
	$(if $(ARGS),,if tools/engines/python vllm -c ''; then $(MAKE) bench-vllm; fi)

# vLLM's whole scheduler, on kvpool and stock. TRACES is a folder with the public traces.
bench-vllm: engines-wheel
	tools/engines/python vllm -m bench.vllm_serving $(if $(TRACES),--traces "$(TRACES)")
	$(if $(TRACES),tools/engines/python vllm -m bench.vllm_host --traces "$(TRACES)")

# `vllm serve` with a real model, stock and with a host tier.
bench-vllm-chats: engines-wheel $(VENV)/.model
	OMP_NUM_THREADS=$(shell nproc) tools/engines/python vllm -m bench.vllm_chats

# Hits against memory, for each eviction policy.
bench-hits: setup
	$(BIN)/python -m bench.hits --traces "$(TRACES)"

bench-kernels: setup
	$(BIN)/python -m pytest bench --benchmark-quiet

engines:
	PYTHON=$(PYTHON) tools/engines/install vllm
	PYTHON=$(PYTHON) tools/engines/install sglang

# Offline, with the packages of $(PYTHON) itself.
gpu-check:
	PYTHON=$(PYTHON) bash .ci/gpu-check

clean:
	rm -rf build dist $(VENV)/.built
