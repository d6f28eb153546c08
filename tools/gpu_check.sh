#!/usr/bin/env bash
# tools/gpu_check.sh [PYTEST ARGUMENTS]: the tests, compute-sanitizer, and the race against PyTorch, on a GPU.
# $PYTHON needs NumPy and PyTorch, and `make gpu-wheels` must have been run, here or elsewhere. It needs no network.
set -euo pipefail

cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
site=$PWD/build/gpu-check
failed=()

step() {
    printf '\n== [%d s] %s\n' "$SECONDS" "$1"
    "${@:2}" || failed+=("$1")
}

"$python" -m pip install --quiet --disable-pip-version-check --no-index --no-deps --upgrade --target "$site" \
    build/gpu-wheels/*.whl
# Kernels and launchers come from the checkout, so that tuning them needs no new wheel.
cp cuda_src/*.cu* "$site/convgrad/cuda_src"
cp pyx/convgrad/_gpu/*.py "$site/convgrad/_gpu"
cp pyx/convgrad/_gpu/runtime/*.py "$site/convgrad/_gpu/runtime"
export PYTHONPATH=$site${PYTHONPATH:+:$PYTHONPATH} OMP_NUM_THREADS=1
"$python" -c 'import convgrad; convgrad.show_config(); convgrad.cuda.to_device([0])'

step tests "$python" -m pytest --quiet --device=cuda --numprocesses=auto --maxprocesses=12 "$@"
if [[ -n ${CUDA_EMULATOR_NVCC:-} ]]; then
    echo "compute-sanitizer needs a real GPU; its cases run without it"
    step "small cases" "$python" -m pytest --quiet tests/gpu/test_kernels.py -k small
    step race "$python" -m benchmarks.gpu --rehearse
else
    # Without this, its tests would only be skipped.
    step "PyTorch adapter" "$python" -c 'import convgrad.torch, torch; torch.zeros(1, device="cuda")'
    for tool in memcheck racecheck; do
        # The driver's errors that PyCUDA and convgrad ask for on purpose are not faults.
        step "$tool" compute-sanitizer --tool "$tool" --error-exitcode 1 --report-api-errors no \
            "$python" -m pytest --quiet tests/gpu/test_kernels.py -k small
    done
    step race "$python" -m benchmarks.gpu
fi

printf '\n== [%d s] %s\n' "$SECONDS" "${failed[*]:-nothing} failed"
[[ ${#failed[@]} -eq 0 ]]
