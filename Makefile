PYTHON ?= python$(shell cat .python-version)
SCALE ?= cpu
KIT ?= .gpu-kit
OUT ?= runs/gpu-check
BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest -q -n 2 --dist loadfile --no-loadscope-reorder

.PHONY: install demo test test-all test-distributed lint bench gpu-kit gpu-check

install: .venv/.installed

.venv/.installed: setup.cfg pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@

demo: install
	$(BIN)/omni-tf run --run runs/demo --data demo

test: install
	$(PYTEST) -m "not slow"

test-all: install
	$(PYTEST)

test-distributed: install
	$(BIN)/python -m pytest -q -m distributed

.venv-torch/.installed: benchmarks/requirements.txt
	$(PYTHON) -m venv .venv-torch
	.venv-torch/bin/python -m pip install --quiet --requirement $<
	touch $@

bench: export TF_ENABLE_ONEDNN_OPTS = 1
bench: install .venv-torch/.installed
	$(BIN)/python benchmarks/speed.py --torch-python .venv-torch/bin/python --scale $(SCALE)
	$(BIN)/python benchmarks/rewrites.py --scale $(SCALE)
	$(BIN)/python benchmarks/predict.py

gpu-kit: install
	$(BIN)/python benchmarks/gpu_kit.py --camvid "$(CAMVID)" --kit "$(KIT)" $(FLAGS)

# For a machine with JAX and PyTorch, and without a network: it installs only the kit's wheels.
gpu-check: PYTHON = python3
gpu-check:
	$(PYTHON) -m pip install --quiet --no-index --no-deps --no-compile --no-cache-dir --upgrade \
		--target build/gpu-check "$(KIT)"/wheels/*.whl
	PYTHONPATH="$(CURDIR):$(CURDIR)/benchmarks/python312:$(CURDIR)/build/gpu-check$${PYTHONPATH:+:$$PYTHONPATH}" \
		$(PYTHON) benchmarks/gpu_check.py --kit "$(KIT)" --out "$(OUT)" $(FLAGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
