# `make run` and `make test` set up .venv first. TORCH picks the build of torch, as in `make run TORCH=torch`.
PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := .venv/bin

.PHONY: run check test test-core test-vllm test-sglang lint

run: .venv/run.stamp
	$(BIN)/moe-backends run

# The quick tests: no offline compiling, no downloads, and of the Triton kernels only the router and the unpacking.
QUICK := tests/test_config.py tests/test_reference.py tests/release tests/quantization tests/lora tests/layer \
	tests/checkpoints/test_dense.py tests/checkpoints/test_files.py tests/checkpoints/test_model_config.py \
	tests/runtime/test_functional.py tests/parallel/test_collectives.py tests/kernels/test_unpack.py \
	tests/integrations/transformers/test_accelerate.py

check: lint
	$(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal $(QUICK) \
		-k "not test_compile and not compiles and (not kernels or test_routing or test_unpack)"

test: test-core
ifeq ($(shell uname -s),Linux)
test: test-vllm test-sglang
endif

test-core: .venv/dev.stamp
	$(BIN)/pytest -n auto --maxprocesses 8 --dist worksteal

test-vllm: .venv-vllm/stamp
	VLLM_TARGET_DEVICE=cpu .venv-vllm/bin/python -m pytest --disable-plugin-autoload tests/integrations/vllm

test-sglang: .venv-sglang/stamp
	.venv-sglang/bin/python -m pytest --disable-plugin-autoload tests/integrations/sglang

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/run.stamp: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --no-compile "$(TORCH)" --editable ".[transformers]"
	touch $@

# A CUDA build of torch brings its own Triton. Beside a CPU build it is added for the interpreter and the compiler.
.venv/dev.stamp: .venv/run.stamp
	$(BIN)/pip install --no-compile --editable ".[dev]" "triton>=3.6; sys_platform == 'linux'"
	touch $@

# vLLM's wheel and what its MoE layer imports, in front of .venv, which lends torch, pytest and this package.
# `--no-deps` keeps out the CUDA builds that the second list asks for.
.venv-vllm/stamp: .venv/dev.stamp tests/integrations/vllm/requirements.txt tests/integrations/vllm/requirements-no-deps.txt
	$(BIN)/python -m venv --clear --without-pip .venv-vllm
	$(BIN)/uv pip install --quiet --python .venv-vllm --requirements tests/integrations/vllm/requirements.txt
	$(BIN)/uv pip install --quiet --python .venv-vllm --no-deps --requirements tests/integrations/vllm/requirements-no-deps.txt
	echo "import site; site.addsitedir('$$(echo "$(CURDIR)"/.venv/lib/*/site-packages)')" > "$$(echo .venv-vllm/lib/*/site-packages)/dev.pth"
	touch $@

# SGLang's wheel and the small packages that its MoE layer imports, in front of the two environments above.
.venv-sglang/stamp: .venv-vllm/stamp tests/integrations/sglang/requirements-no-deps.txt
	$(BIN)/python -m venv --clear --without-pip .venv-sglang
	$(BIN)/uv pip install --quiet --python .venv-sglang --no-deps --requirements tests/integrations/sglang/requirements-no-deps.txt
	echo "import site; site.addsitedir('$$(echo "$(CURDIR)"/.venv-vllm/lib/*/site-packages)')" > "$$(echo .venv-sglang/lib/*/site-packages)/dev.pth"
	touch $@
