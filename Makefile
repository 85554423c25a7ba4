# make lab       JupyterLab on the notebooks
# make test      the tests and the notebooks
# make test-all  those, then the slow tests (make test-slow)
# make lint      ruff and mypy
# ARGS goes to JupyterLab or pytest. CUDA=cu12, CUDA=cu13 or CUDA= overrides the choice made from the driver.

PYTHON ?= python3
CUDA := $(shell $(PYTHON) tools/cuda_extra.py)
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python
# With no GPU, the compiler alone still gives kernel reports and lints.
PARTS := lm,spiking,operators,dask,$(or $(CUDA),compiler)
# A notebook's cells share one kernel, so each file stays on one worker.
PYTEST := $(BIN)/python -m pytest --numprocesses auto --maxprocesses 8 --dist loadfile
# From 2.11 on, PyTorch brings CUDA 13, whose libraries would take over the compiler and not run on a CUDA 12 driver.
TORCH := torch==$(if $(filter cu12,$(CUDA)),2.10.0,2.13.0)

LAB_READY := .venv/lab-$(CUDA).ready
TEST_READY := .venv/test-$(CUDA).ready

.PHONY: lab test test-slow test-all lint

lab: $(LAB_READY)
	$(BIN)/workbench lab notebooks $(ARGS)

test: $(TEST_READY)
	$(PYTEST) -m "not slow" --nbval-lax --nbval-current-env $(ARGS)

test-slow: $(TEST_READY)
	$(PYTEST) -m slow $(ARGS)

test-all: test
	$(MAKE) test-slow

lint: $(TEST_READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/uv:
	python=$$($(PYTHON) tools/find_python.py) && "$$python" -m venv .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check uv

$(LAB_READY): pyproject.toml | $(BIN)/uv
	$(INSTALL) --editable ".[$(PARTS)]"
	touch $@

# PyTorch is the tests' reference. pip installs it, because uv ignores the pip settings that can select a CPU build.
$(TEST_READY): pyproject.toml | $(BIN)/uv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check $(TORCH)
	$(INSTALL) --editable ".[$(PARTS),torch,test]"
	touch $@ $(LAB_READY)
