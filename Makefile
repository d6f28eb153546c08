# Needs Python 3.11 or later and GCC. Everything else is installed into .venv on first use.

PYTHON ?= python3
GPU_PYTHON ?= python3.12
BIN := .venv/bin

SANITIZED := build/sanitize
TYPED := pyx setup.py benchmarks examples/*.py tools wheels
CYTHON_FILES := $(shell find pyx examples -name '*.pyx' -o -name '*.px[di]')
C_FILES := $(shell find include pyx tests examples/c -name '*.[ch]')
CUDA_FILES := $(wildcard cuda_src/*.cu* tests/cuda_emulator/driver/*.cpp)
SIMD_OBJECTS := $(foreach size,4 8,$(patsubst pyx/convgrad/_cpu/kernels/%.h,build/lint/%.$(size).o,$(wildcard pyx/convgrad/_cpu/kernels/isa_*.h)))
WARNINGS := -Wall -Wextra -Werror
# A compiler's arguments for the SIMD kernels of one instruction set's header, with sums of so many bytes.
simd_arguments = -std=gnu11 -Iinclude -DNAME='""' -DTABLE=table -DREAL_BYTES=$(2) \
	-include pyx/convgrad/_cpu/kernels/$(1).h -x c pyx/convgrad/_cpu/kernels/table.h

# Together these reach every kernel. They are for the builds on which the whole suite is slow.
KERNEL_TESTS := $(addprefix tests/cpu/conv/, test_algorithms.py test_hand_made.py test_idle_taps.py test_kernel_paths.py test_locality.py \
	test_skipping.py test_integers.py test_fourier.py::test_errors_stay_in_their_window) $(addprefix tests/operations/, \
	test_conv_activation.py::test_a_relu_of_whole_numbers_is_exact \
	test_conv_examples.py test_extreme_statistics.py test_rounding.py test_columns.py test_prelu.py test_slices.py \
	$(addprefix test_conv_medium.py::, test_the_tables_reach_every_kernel test_accumulating_into_dense_results \
		test_other_types_are_accurate_and_repeatable) \
	$(addprefix test_normalize.py::, test_every_activation test_every_way_of_cutting) \
	$(addprefix test_unit.py::, test_every_variant_on_every_kernel_family test_every_activation_in_every_variant))

# What a compiler's OpenMP runtime and a kind of Python can each get wrong.
THREAD_TESTS := $(addprefix tests/cpu/runtime/, test_threads.py test_processes.py test_cores.py test_contention.py \
	test_float_mode.py test_interrupt.py test_small_stacks.py test_instruction_sets.py)
PORT_TESTS = $(or $(ARGS),--examples=25 $(KERNEL_TESTS) $(THREAD_TESTS))

# The operation tests that CI runs on the emulator, after tests/gpu, which reaches every GPU kernel.
EMULATED_TESTS := tests/gpu $(addprefix tests/operations/, \
	test_conv_examples.py test_conv_random.py test_phi.py test_phi_unit.py test_unit.py::test_small_units \
	test_prelu.py::test_small_integers_give_exact_results test_slices.py::test_any_basic_index \
	$(addprefix test_columns.py::, test_vol2col_on_small_volumes test_col2vol_on_small_volumes))
EMULATE := PYTHON=$(CURDIR)/$(BIN)/python tests/cuda_emulator/run

# Tests that share the cores keep their full teams, but an idle thread must sleep rather than spin.
SHARING := env OMP_WAIT_POLICY=passive
ON_EVERY_CORE := $(SHARING) $(BIN)/pytest --numprocesses=logical --maxprocesses=8 --dist=worksteal
# Makes targets two at a time, once all that they need is installed and built. Name those that use one core first.
SIDE_BY_SIDE := --jobs=2 --keep-going --output-sync=target --no-print-directory --old-file=build PREPARED=1

# The stamps of the named dependency groups of pyproject.toml.
groups = $(patsubst %,.venv/%.installed,$(1))
# The folder of a set of conda-forge's programs, for a recipe.
conda = $$(tools/conda_tools.sh $(1))

# The ends of what the extras allow, where .venv has another version.
VERSIONS := oldest-jax oldest-dask oldest-torch newest-torch oldest-paddle
oldest-jax := --no-deps jax==0.8.0 jaxlib==0.8.0
oldest-dask := --no-deps dask==2025.12.0 distributed==2025.12.0
oldest-torch := torch==2.9.0
newest-torch := torch
oldest-paddle := --no-deps paddlepaddle==3.0.0 astor decorator

.PHONY: build demo examples test test-adapters test-paddle test-large test-peers test-aarch64 test-install test-all soak sanitize sanitize-kernels
.PHONY: $(VERSIONS:%=test-%) test-clang test-gcc9 test-old-glibc test-free-threaded neon-model test-release
.PHONY: test-thorough test-ci test-emulated test-emulated-subset test-nvcc gpu-wheels gpu-check gpu-model
.PHONY: wheel test-wheel bench docs lint format clean
.DELETE_ON_ERROR:
# Two runs of pip, or of Cython, would write the same files. The build uses every core by itself.
ifndef PREPARED
.NOTPARALLEL:
endif

build: $(call groups,build) .venv/checkout.linked | pyx/convgrad/include pyx/convgrad/cuda_src
	$(BIN)/python setup.py --quiet build_ext --inplace

examples: $(call groups,test adapters) build
	for example in deblur patches one_line denoise paddle_digits; do $(BIN)/python examples/$$example.py || exit; done

demo: $(call groups,demo) build
	$(BIN)/python examples/digits.py

test: $(call groups,test) build
	$(ON_EVERY_CORE) $(ARGS)

test-thorough: $(call groups,test) build
	$(ON_EVERY_CORE) --thorough $(ARGS)

test-large: $(call groups,test) build
	$(BIN)/pytest -m large $(ARGS)

test-adapters: $(call groups,test adapters models) build
	$(BIN)/pytest tests/adapters --ignore=tests/adapters/paddle_adapter $(ARGS)

# In a process of its own, since importing Paddle changes the environment and the handlers of signals.
test-paddle: $(call groups,test adapters) build
	$(BIN)/pytest tests/adapters/paddle_adapter $(if $(SHAPES),--shapes="$(SHAPES)") $(ARGS)

$(VERSIONS:%=test-%): test-%: $(call groups,test adapters) .venv/versions/% build
	PYTHONPATH=$(CURDIR)/.venv/versions/$* $(BIN)/pytest --examples=25 \
		tests/adapters/$(lastword $(subst -, ,$*))_adapter $(ARGS)

.venv/versions/%: pyproject.toml | $(BIN)/pip
	rm -rf $@
	$(BIN)/pip install --quiet --disable-pip-version-check --no-warn-conflicts --target $@ $($*)

test-peers: $(call groups,test peers) build
	$(BIN)/pytest -m peers $(if $(SHAPES),--shapes="$(SHAPES)") $(ARGS)

test-clang: COMPILER = clang
test-gcc9: COMPILER = $(call conda,gcc9)/bin/x86_64-conda-linux-gnu-gcc
test-clang test-gcc9: test-%: $(call groups,test) build
	export CC=$(COMPILER) && LDSHARED="$$CC -shared" $(BIN)/python setup.py --quiet build --build-base build/$* --build-lib build/$*/pyx
	PYTHONPATH=$(CURDIR)/build/$*/pyx $(BIN)/pytest $(PORT_TESTS)

test-old-glibc:
	PYTHON=$(PYTHON) wheels/build.sh x86_64
	python=$$(tools/old_glibc_python.sh) && PYTHON=$$python wheels/test.sh newest $(PORT_TESTS)

test-free-threaded: export WHEELS := wheels/free-threaded
test-free-threaded:
	PYTHON=$(call conda,free-threaded)/bin/python wheels/build.sh x86_64
	PYTHON=$(call conda,free-threaded)/bin/python wheels/test.sh newest $(PORT_TESTS) $(if $(ARGS),,tests/c_interface)

# A Python under qemu cannot start another, which many tests of threads do.
test-aarch64: MODE_TESTS := $(addprefix tests/cpu/runtime/test_float_mode.py::, test_calls_leave_the_mode_alone \
	test_worker_threads_follow_the_caller_into_flush_to_zero_and_back)
test-aarch64: $(BIN)/pip
	PYTHON=$(PYTHON) wheels/build.sh aarch64
	tools/test_aarch64.sh --brief $(or $(ARGS),--examples=25 $(KERNEL_TESTS) $(MODE_TESTS))

neon-model: build/neon/float32.s build/neon/float64.s | $(BIN)/pip
	$(BIN)/python tools/model_neon.py --llvm-mca $(call conda,llvm)/bin/llvm-mca $^

# With the aarch64 wheel's compiler, and the flags of setup.py that shape the code.
build/neon/float%.s: $(filter %.h,$(C_FILES))
	@mkdir -p $(@D)
	$(call conda,wheel-aarch64)/bin/aarch64-conda-linux-gnu-gcc -O2 -fPIC -fwrapv -ffp-contract=fast -fno-math-errno -DNDEBUG \
		$(call simd_arguments,isa_neon,$$(($* / 8))) -S -o $@

test-emulated-subset: SUBSET := --examples=25 $(EMULATED_TESTS)
test-emulated test-emulated-subset: $(call groups,test emulated) build
	$(EMULATE) $(ON_EVERY_CORE) --device=cuda $(SUBSET) $(ARGS)

test-nvcc: $(call groups,test) build
	$(ON_EVERY_CORE) -m nvcc $(ARGS)

gpu-wheels:
	PYTHON=$(PYTHON) tools/gpu_wheels.sh $(GPU_PYTHON)

gpu-check:
	$(PYTHON) tools/gpu_check.py $(if $(STEPS),--steps=$(STEPS)) $(if $(LOGS),--logs="$(LOGS)") $(ARGS)

gpu-model: $(call groups,test emulated) build
	$(EMULATE) $(BIN)/python -m benchmarks gpu_model $(ARGS)

test-install:
	PYTHON=$(PYTHON) tools/test_install.sh

soak: $(call groups,test) build
	$(BIN)/pytest -m soak --capture=no

wheel:
	PYTHON=$(PYTHON) wheels/build.sh

test-wheel: export WHEELS := build/host-wheel
test-wheel:
	PYTHON=$(PYTHON) wheels/build.sh host
	PYTHON=$(PYTHON) wheels/test.sh oldest $(or $(ARGS),--examples=25 $(KERNEL_TESTS) tests/c_interface tests/facade/test_inputs.py)

test-all: $(call groups,test adapters models peers emulated) $(addprefix .venv/versions/oldest-,jax paddle) build
	$(SHARING) $(MAKE) $(SIDE_BY_SIDE) sanitize test-install test-peers test-large test-adapters \
		test-paddle test-oldest-jax test-oldest-paddle test-nvcc test-thorough test-emulated

# Leaves the wheels of a release in wheels/.
test-release: $(call groups,test adapters) $(addprefix .venv/versions/,oldest-dask oldest-torch newest-torch) build
	for set in wheel-x86_64 wheel-aarch64; do tools/conda_tools.sh $$set || exit; done # two targets use each
	$(SHARING) $(MAKE) $(SIDE_BY_SIDE) test-aarch64 test-oldest-torch test-newest-torch test-old-glibc \
		test-free-threaded test-gcc9 test-oldest-dask neon-model

# What CI makes after lint and test.
test-ci: $(call groups,test adapters models docs demo emulated) .venv/versions/oldest-paddle build
	$(SHARING) $(MAKE) $(SIDE_BY_SIDE) sanitize-kernels test-clang test-wheel test-adapters test-paddle \
		test-oldest-paddle docs demo test-emulated-subset test-nvcc

sanitize-kernels: SUBSET := --examples=25 $(KERNEL_TESTS) $(addprefix tests/c_interface/test_,calls.py fuzz.py buffers.py)
sanitize sanitize-kernels: $(call groups,build test)
	CONVGRAD_SANITIZE=1 $(BIN)/python setup.py --quiet build --build-base $(SANITIZED) --build-lib $(SANITIZED)/lib
	$(BIN)/python tools/sanitize.py $(SANITIZED)/lib -m "not large and not peers and not soak and not nvcc and not no_sanitizer" \
		$(SUBSET) $(ARGS)

bench: $(call groups,peers adapters filters pretrained) build
	$(BIN)/python -m benchmarks $(ARGS)

# Paddle runs programs as it is imported, which pdoc does not allow while it imports a module.
docs: $(call groups,adapters docs) build
	$(BIN)/python -c 'import paddle, pdoc.__main__; pdoc.__main__.cli()' --docformat numpy --no-show-source \
		--output-directory build/docs convgrad convgrad.ndimage convgrad.torch convgrad.jax convgrad.dask convgrad.paddle

lint: $(call groups,build test lint) $(SIMD_OBJECTS)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/cython-lint $(CYTHON_FILES)
	$(BIN)/clang-format --dry-run --Werror $(C_FILES) $(CUDA_FILES)
	$(CC) -x c -std=c99 -pedantic $(WARNINGS) -fsyntax-only include/convgrad.h
ifneq ($(shell command -v $(firstword $(CXX))),)
	$(CXX) -x c++ -std=c++11 -pedantic $(WARNINGS) -fsyntax-only include/convgrad.h
endif
	$(BIN)/mypy $(TYPED)
	$(BIN)/python tools/check_imports.py

format: $(call groups,lint)
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(C_FILES) $(CUDA_FILES)

clean:
	rm -rf build dist pyx/*.egg-info .hypothesis .mypy_cache .pytest_cache .ruff_cache
	find pyx -name '*.so' -delete
	find . -name .venv -prune -o -name __pycache__ -prune -exec rm -rf {} +

# Some warnings come only from the optimiser, so the SIMD kernels are compiled in full.
build/lint/%.o: $(filter %.h,$(C_FILES))
	@mkdir -p $(@D)
	$(CC) -O2 $(WARNINGS) $(call simd_arguments,$(basename $*),$(subst .,,$(suffix $*))) -c -o $@

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Set PYTHON to Python 3.11 or later.")'
	$(PYTHON) -m venv .venv

# The pip that comes with Python may be too old for --group.
.venv/%.installed: pyproject.toml | $(BIN)/pip
	@$(BIN)/python -c 'import sys, tomllib; print(*tomllib.load(sys.stdin.buffer)["dependency-groups"]["$*"], sep="\n")' \
		< $< > .venv/$*.txt
	$(BIN)/pip install --quiet --disable-pip-version-check --requirement .venv/$*.txt
	@touch $@

# Does what an editable install would, without its second build.
.venv/checkout.linked: pyproject.toml | .venv/build.installed
	$(BIN)/python setup.py --quiet egg_info
	echo "$(CURDIR)/pyx" > "$$($(BIN)/python -c 'import site; print(site.getsitepackages()[0])')/convgrad.pth"
	@touch $@

pyx/convgrad/include pyx/convgrad/cuda_src:
	ln -s ../../$(@F) $@
