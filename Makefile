# `make demo` and `make test` set up all that they need, in .venv-* folders.
PYTHON ?= python3
# For the demo: a hub name or a folder. It reaches the shell as text, through the environment.
override MODEL := $(value MODEL)
export MODEL
# One worker more than there are cores, since many tests wait for pip or for a timer.
PYTEST_FLAGS ?= -n $(shell expr $$(nproc) + 1) --dist worksteal
# The tests start hundreds of processes, and each would compile what it imports anew.
unexport PYTHONDONTWRITEBYTECODE
MAKEFLAGS += -j3  # the environments are set up while the wheel is built

# CUDA 12 only where the driver is too old for 13.
DRIVER := $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null | head -n 1 | grep -o '^[0-9]*')
EXTRA ?= $(shell [ "$(or $(DRIVER),580)" -lt 580 ] && echo cu12 || echo cu13)

SOURCES := pyproject.toml CMakeLists.txt \
	$(shell find codegen cuda_kernels cuda_kernels_12 cuda_kernels_13 -type f -not -name '*.pyc')
WHEEL = $$(echo build/dist/*.whl)
DEVICE_CODE = $(shell find cuda_kernels -name '*.cu' -o -name '*.cuh' -o -name '*.h')

.PHONY: demo test test-cu13 test-cu12 lint wheel clean
.SECONDARY:

demo: .venv-demo/installed-$(EXTRA)
	@.venv-demo/bin/python examples/block.py
	@echo
	@.venv-demo/bin/python examples/generate.py $${MODEL:+"--model=$$MODEL"} || [ $$? = 3 ]

test: lint test-cu13 test-cu12
	@cat build/test-cu12.log
	@.venv-cu13/bin/python -m benchmarks.record || echo 'The GPU record is out of date, incomplete or has a failure; see AGENTS.md.'

test-cu13: .venv-cu13/installed
	OMP_NUM_THREADS=1 .venv-cu13/bin/pytest $(PYTEST_FLAGS)

# This runs beside the other, so its output waits in a file.
test-cu12: .venv-cu12/installed
	OMP_NUM_THREADS=1 .venv-cu12/bin/pytest $(PYTEST_FLAGS) -m 'not one_major' > build/test-cu12.log 2>&1 \
		|| { cat build/test-cu12.log; exit 1; }

lint: .venv-cu13/tools
	.venv-cu13/bin/python -m codegen --check
	.venv-cu13/bin/ruff check .
	.venv-cu13/bin/ruff format --check .
	.venv-cu13/bin/mypy
	.venv-cu13/bin/lint-imports --no-cache
	PATH="$(CURDIR)/.venv-cu13/bin:$$PATH" cython-lint cuda_kernels/runtime/*.pyx cuda_kernels/runtime/*.pxd
	.venv-cu13/bin/clang-format --dry-run --Werror $(DEVICE_CODE)

wheel: build/dist/built

clean:
	rm -rf build .venv-*

.venv-%/created:
	@echo 'Making the environment .venv-$*'
	@$(PYTHON) -m venv .venv-$*
	@.venv-$*/bin/pip install -q --upgrade 'pip>=25.1'
	@touch $@

# The wheel is built from the sdist, so a file missing there shows.
build/dist/built: .venv-build/created $(SOURCES)
	@echo 'Building the wheel: Cython and C for CUDA 12 and 13, a minute or two. The log is build.log'
	@rm -rf build/dist
	@.venv-build/bin/pip install -q build
	@{ .venv-build/bin/python -m build --outdir build/dist . 2>&1 || echo 'The build failed.'; } \
		| tee build.log | sed -u -n -E 's|^\[([0-9]*0)/([0-9]+)\].*|  step \1 of \2|p; s|^\[ *([0-9]*0%)\].*Built.*|  \1|p'
	@! grep -q '^The build failed' build.log || { cat build.log; exit 1; }
	@mv build.log build/
	@touch $@

.venv-cu13/tools: .venv-cu13/created pyproject.toml
	.venv-cu13/bin/pip install -q --no-compile --group test --group lint --group oracles --group frameworks
	touch $@

.venv-cu12/tools: .venv-cu12/created pyproject.toml
	.venv-cu12/bin/pip install -q --group test --group oldest
	touch $@

.venv-cu%/installed: .venv-cu%/tools build/dist/built
	$(@D)/bin/pip install -q --force-reinstall --no-deps $(WHEEL)
	$(@D)/bin/pip install -q "$(WHEEL)[cu$*]"
	touch $@

.venv-demo/installed-cu%: .venv-demo/created build/dist/built
	@echo 'Installing it, with NVRTC and the tokenizer: about 150 MB to download'
	@$(@D)/bin/pip install -q --force-reinstall --no-deps $(WHEEL)
	@$(@D)/bin/pip install -q "$(WHEEL)[cu$*]" --group demo
	@rm -f $(@D)/installed-*
	@touch $@
