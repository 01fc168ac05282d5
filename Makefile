# `make run` and `make test` set up .venv first. TORCH picks the build of torch, as in `make run TORCH=torch`.
PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := .venv/bin

.PHONY: run test lint

run: .venv/run.stamp
	$(BIN)/moe-backends run

test: .venv/dev.stamp
	$(BIN)/pytest -n auto --maxprocesses 8 --dist worksteal

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/run.stamp: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install "$(TORCH)" --editable ".[transformers]"
	touch $@

# A CUDA build of torch brings its own Triton. Beside a CPU build it is added for the interpreter and the compiler.
.venv/dev.stamp: .venv/run.stamp
	$(BIN)/pip install --editable ".[dev]" "triton>=3.6; sys_platform == 'linux'"
	touch $@
