PYTHON ?= python3
BIN := .venv/bin
FLOORS ?= .venv-floors
VLLM ?= .venv-vllm
LLAMA_CPP ?= .venv/llama.cpp
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

.PHONY: run test test-slow test-browser test-models test-runtimes test-floors test-gpu test-vllm audit lint bench screenshots

run: .venv/.installed
	$(BIN)/numstab dashboard $(ARGS)

test: .venv/.installed-dev
	$(PYTEST) -m "not slow and not models and not browser and not runtimes" $(ARGS)

test-slow: .venv/.installed-dev .venv/deepspeed
	$(PYTEST) -m slow $(ARGS)

test-browser: .venv/.installed-dev
	$(PYTEST) -m browser $(ARGS)

test-models: .venv/.installed-dev
	$(PYTEST) -m models $(ARGS)

test-runtimes: .venv/.installed-dev $(LLAMA_CPP)
	NUMSTAB_TEST_LLAMA_CPP=$(abspath $(LLAMA_CPP)) $(PYTEST) -m runtimes $(ARGS)

test-floors: $(FLOORS)/.installed
	OMP_NUM_THREADS=1 NUMBA_CACHE_DIR=$(FLOORS)/numba $(FLOORS)/bin/python -m tests.floors test $(ARGS)

test-gpu: .venv/.installed-dev
	$(BIN)/pytest tests/gpu $(ARGS)

test-vllm: .venv/.installed-dev $(VLLM)/.installed
	OMP_NUM_THREADS=1 NUMSTAB_VLLM=$(abspath $(VLLM)) $(BIN)/pytest tests/vllm $(ARGS)

audit: .venv/.installed-dev
	OMP_NUM_THREADS=1 $(BIN)/python -m tests.audit.rates $(ARGS)
	for kind in diffusion multimodal; do OMP_NUM_THREADS=1 $(BIN)/python -m tests.audit.test_$${kind}_models $$(date +%s) || exit 1; done
	NUMSTAB_AUDIT_SEED=$$(date +%s) NUMSTAB_AUDIT_CASES=3000 $(PYTEST) tests/audit/test_invariants.py tests/audit/test_schemes.py tests/audit/test_stored_values.py tests/audit/test_gguf_files.py tests/audit/test_onnx_graphs.py

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.installed-dev
	for script in benchmarks/bench_*.py; do $(BIN)/python $$script || exit 1; done

screenshots: .venv/.installed-dev
	$(BIN)/python -m tests.browser.screenshots $(ARGS)

.venv/.installed: requirements.txt pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "numstab needs Python 3.11 or newer. Try: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	@echo "Installing the requirements. The first time, this takes a few minutes."
	$(BIN)/pip install --quiet --requirement requirements.txt --editable .
	touch $@

.venv/.installed-dev: .venv/.installed requirements-dev.txt
	$(BIN)/pip install --quiet --requirement requirements-dev.txt
	touch $@

# One test runs the recorder under DeepSpeed. It lies apart, since transformers behaves differently beside it.
.venv/deepspeed: | .venv/.installed-dev
	$(BIN)/pip install --quiet --no-deps --target $@ deepspeed==0.20.4 einops==0.8.2 hjson==3.1.0 py-cpuinfo==9.0.0

# To test another build, give its folder as LLAMA_CPP.
$(LLAMA_CPP): | .venv/.installed-dev
	micromamba create --quiet --yes --prefix $(abspath $@) --channel conda-forge 'llama.cpp=9222=cpu*'

# vLLM lies apart, without its GPU libraries, and takes torch and transformers from .venv.
$(VLLM)/.installed: tests/vllm/requirements.txt | .venv/.installed-dev
	$(BIN)/pip install --quiet --no-deps --upgrade --target $(VLLM) --requirement $<
	touch $@

$(FLOORS)/.installed: pyproject.toml requirements-dev.txt tests/floors.py
	$(PYTHON) -m venv $(FLOORS)
	$(FLOORS)/bin/python -m tests.floors install
	touch $@
