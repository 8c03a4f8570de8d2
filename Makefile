PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile
PYTEST := $(BIN)/python -m pytest --numprocesses=2 --dist=worksteal
# These run on their own, since the others are quicker with flags that XLA takes for a whole process.
OPTIMISED = $(shell grep -rl --include="test_*.py" mark.optimised tests)
# The tests start many processes, and each would compile the package, or all that uv installed, again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup demo test test-slow test-install lint reference benchmark gpu-check requirements

setup: .venv/.installed

# The environment is rebuilt if PYTHON= names another version than the one that built it.
ifneq ($(origin PYTHON),file)
ifneq ($(shell $(PYTHON) --version 2>&1),$(shell $(BIN)/python --version 2>&1))
.PHONY: .venv/pyvenv.cfg
endif
endif

.venv/pyvenv.cfg:
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else "Python 3.11 or newer is needed; name one with PYTHON=.")'
	$(PYTHON) -m venv --clear .venv

.venv/.installed: .venv/pyvenv.cfg requirements.txt pyproject.toml
	$(PIP) --requirement requirements.txt
	$(PIP) --no-deps --editable .
	touch $@

demo: setup
	$(BIN)/vit-jax --config=demo --workdir=runs/demo

test: setup
	$(PYTEST) -m 'not slow and not optimised'
	$(PYTEST) -m 'not slow and optimised' $(OPTIMISED)

test-slow: setup
	$(PYTEST) -m 'slow and not optimised'
	$(PYTEST) -m 'slow and optimised' $(OPTIMISED)

test-install: setup
	tests/installed.sh

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# torch, timm and transformers, which some tests and the benchmark compare with.
reference: setup
	$(PIP) --constraint requirements.txt --editable '.[reference]'

benchmark: reference
	$(PIP) --constraint requirements.txt --editable '.[openvino]'
	$(BIN)/python -m benchmarks.speed

# Compiling for a GPU needs JAX 0.12, and so Python 3.12. CUDA's plugin stays out of the tests' way.
gpu-check: setup
	$(BIN)/uv venv --quiet --allow-existing --no-python-downloads --python '>=3.12' .venv/gpu
	$(BIN)/uv pip install --quiet --python .venv/gpu --constraint requirements.txt --editable '.[cuda]'
	JAX_PLATFORMS=cpu .venv/gpu/bin/python -m benchmarks.gpu_check $(FLAGS)

requirements: setup
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate \
		--extra dev pyproject.toml --output-file requirements.txt
