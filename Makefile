PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint notebooks wheel

demo: $(VENV)/.sklearn
	$(BIN)/python -m sls_jax

# Each worker starts on one stretch of the tests, whose neighbours share compiled programs.
# The workers fill the cores, so BLAS threads would only wait on each other.
test: $(VENV)/.test
	OPENBLAS_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# ARGS=--inplace also stores the new outputs.
notebooks: $(VENV)/.dev
	ls notebooks/*.ipynb | PATH="$(abspath $(BIN)):$$PATH" \
		xargs -n 1 -P 2 jupyter execute --timeout 600 $(ARGS)

wheel: | $(BIN)/python
	$(BIN)/python -m pip wheel --quiet --no-deps --wheel-dir dist .
	@ls dist/*.whl

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# One stamp for each extra of pyproject.toml. PINS are further requirements for pip.
# Byte-compiling every file would take most of the time, and few of them are ever imported.
# So Python must keep what it compiles, or each process that a test starts would compile jax again.
unexport PYTHONDONTWRITEBYTECODE
$(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable ".[$*]" $(PINS)
	touch $@
