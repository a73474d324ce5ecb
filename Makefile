PYTHON ?= python3
VENV ?= .venv
NULL_GPU ?= .null-gpu
OLDEST ?= .oldest
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
SCRIPTS := $(wildcard *.py)

.PHONY: train test lint checksums null-gpu newcomer oldest llama-check bench gpu-check gpu-report gpu-bench

train: $(VENV)/.installed
	$(BIN)/python train.py $(ARGS)
	$(BIN)/python sample.py

test: $(VENV)/.installed-dev
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal -m "not llama_cpp" $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy $(SCRIPTS) gptkiln

# After a change to train.py, model.py or optim.py that is meant for release: see gptkiln/device/shipped.py.
checksums:
	$(PYTHON) -m gptkiln.device.shipped

# Our kernels in Triton's interpreter, and the CUDA path with no GPU, as an H100, an RTX 30 and a T4.
# Needs Linux on x86-64, gcc and 6 GB of disk.
NULL_GPU_TESTS := tests/null_gpu/python.sh $(NULL_GPU) -m pytest --numprocesses 2 --dist worksteal tests/null_gpu
null-gpu: $(NULL_GPU)/null-gpu/libcuda.so.1
	TRITON_INTERPRET=1 $(NULL_GPU)/bin/python -m pytest --numprocesses 2 tests/device/test_gpu_kernels.py
	NULL_SM=90 $(NULL_GPU_TESTS) $(ARGS)
	NULL_SM=86 $(NULL_GPU_TESTS) -m "not one_capability" $(ARGS)
	NULL_SM=75 $(NULL_GPU_TESTS) -m "not one_capability" $(ARGS)

# The README's commands as a newcomer runs them, with the newest versions that the ranges allow.
newcomer:
	PYTHON=$(PYTHON) tests/newcomer.sh

# The lowest version in every range. The tests that are left out compare with references that need newer ones.
oldest: $(OLDEST)/.installed
	$(OLDEST)/bin/python -m pytest --numprocesses 2 --dist worksteal $(ARGS) \
		$(foreach name,prepare sources dataset model routes train graphs sample plot trackers promises stored project,\
			$(wildcard tests/test_$(name).py tests/*/test_$(name).py))

# Needs micromamba.
llama-check: $(VENV)/.installed-dev .llama.cpp/ollama/bin/ollama
	PATH="$(CURDIR)/.llama.cpp/ollama/bin:$(CURDIR)/.llama.cpp/llama/bin:$$PATH" $(BIN)/python -m pytest --numprocesses 2 -m llama_cpp tests/test_convert.py tests/corpus/test_chat.py tests/weights/test_ollama.py

# make bench NANOGPT=its/checkout SHAKESPEARE=input.txt
bench: $(VENV)/.installed-dev
	$(if $(and $(NANOGPT),$(SHAKESPEARE)),,$(error give NANOGPT=a checkout of nanoGPT and SHAKESPEARE=Tiny Shakespeare))
	$(BIN)/python -m benchmarks.versus_nanogpt $(NANOGPT) $(SHAKESPEARE) $(ARGS)
	$(BIN)/python -m benchmarks.decoding

# These three install nothing. They use the Python on PATH, which needs requirements.txt and pytest.
gpu-check:
	$(PYTHON) tests/gpu_check.py $(ARGS)

INPUTS = $(if $(NANOGPT),--nanogpt $(NANOGPT)) $(if $(SHAKESPEARE),--shakespeare $(SHAKESPEARE))
gpu-report:
	$(PYTHON) -m benchmarks.gpu_report $(INPUTS) $(ARGS)

gpu-bench:
	$(PYTHON) -m benchmarks.gpu $(INPUTS) $(ARGS)

$(VENV)/.installed: requirements.txt constraints.txt
	$(PYTHON) -c "import sys; sys.exit('gptkiln needs Python 3.11 or newer: make PYTHON=python3.12' if sys.version_info < (3, 11) else 0)"
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --requirement requirements.txt
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed requirements-dev.txt
	$(INSTALL) --requirement requirements-dev.txt
	touch $@

$(NULL_GPU)/.installed: requirements.txt
	$(PYTHON) -m venv $(NULL_GPU)
	$(NULL_GPU)/bin/python -m pip install --quiet torch==2.14.1 --requirement requirements.txt safetensors transformers pytest pytest-xdist
	touch $@

$(NULL_GPU)/null-gpu/libcuda.so.1: $(NULL_GPU)/.installed tests/null_gpu/driver.c tests/null_gpu/build.sh
	tests/null_gpu/build.sh $(NULL_GPU)

$(OLDEST)/.installed: requirements.txt pyproject.toml
	$(PYTHON) -m venv $(OLDEST)
	{ grep -v '^#' requirements.txt; grep -oE '[a-z-]+>=[0-9.]+,' pyproject.toml; } | sed 's/>=/==/; s/,.*//' > $(OLDEST)/lowest.txt
	$(OLDEST)/bin/python -m pip install --quiet --requirement $(OLDEST)/lowest.txt pytest pytest-xdist flask flask-cors 'setuptools>=77'
	touch $@

# Apart, since Ollama's own engine crashes if it finds llama.cpp's libraries beside its own.
.llama.cpp/ollama/bin/ollama:
	micromamba create --yes --quiet --prefix "$(CURDIR)/.llama.cpp/llama" --channel conda-forge llama.cpp
	micromamba create --yes --quiet --prefix "$(CURDIR)/.llama.cpp/ollama" --channel conda-forge 'ollama=0.24=cpu*'
