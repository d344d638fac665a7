PYTHON ?= python3
# Which pins to install; see BUILD.md. Python 3.11 has only the oldest stack.
STACK ?= $(shell $(PYTHON) -c "import sys; print('newest' if sys.version_info >= (3, 12) else 'oldest')")
VENV ?= .venv
BIN := $(VENV)/bin
WORKERS ?= 2
PYTEST_FLAGS ?=
MINUTES ?= 60
GPU_CHECK_FLAGS ?=

.PHONY: demo test test-all goldens lint offline-gpu benchmark gpu-check

demo: $(VENV)/.has-test
	$(BIN)/python -m fusion explain hlo_fixtures/transformer_block.hlo
	$(BIN)/python -m fusion verify hlo_fixtures/transformer_block.hlo

test: $(VENV)/.has-test
	$(BIN)/python -m pytest -n $(WORKERS) --dist worksteal $(PYTEST_FLAGS)

# What CI leaves out. It installs its own stacks.
test-all:
	bash .ci/test-all

goldens: $(VENV)/.has-test
	$(BIN)/python -m pytest tests/test_goldens.py tests/test_support_page.py --update-goldens

lint: $(VENV)/.has-test $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

offline-gpu: $(VENV)/.has-test $(VENV)/.has-offline-gpu

benchmark: offline-gpu
	$(BIN)/python -m benchmarks

# Installs nothing: it runs in the Python that has JAX for your GPU.
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check --minutes $(MINUTES) $(GPU_CHECK_FLAGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# The stem is the name of an extra in pyproject.toml.
$(VENV)/.has-%: pyproject.toml constraints/$(STACK).txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints/$(STACK).txt --editable '.[$*]'
	touch $@
