#!/usr/bin/env bash
# tools/gpu_wheels.sh GPU_PYTHON: gathers in build/gpu-wheels all that tools/gpu_check.py installs, for an offline machine
# with that version of Python. GPU_PYTHON is a path, or a name such as python3.12 that the PATH, pyenv or uv has.
set -euo pipefail

cd "$(dirname "$0")/.."
folder=build/gpu-wheels

# pyenv puts a shim on the PATH for each version, which fails unless that version is selected.
candidates() {
    echo "$1"
    pyenv whence --path "$1" 2>/dev/null | tac || true
    uv python find "$1" 2>/dev/null || true
}

python=
while [[ -z $python ]] && read -r candidate; do
    python=$("$candidate" -c 'import sys, venv; print(sys.executable)' 2>/dev/null) || python=
done < <(candidates "$1")
[[ -n $python ]] || { echo "$0: neither the PATH, pyenv nor uv has $1; install it, or set GPU_PYTHON to its path" >&2; exit 1; }
hash nvcc 2>/dev/null || { echo "$0: PyCUDA is built against the CUDA toolkit; put nvcc on the PATH" >&2; exit 1; }
echo "The wheels are for $python."

rm -rf "$folder"
WHEELS=$folder wheels/build.sh
rm "$folder"/convgrad-*.tar.gz
tools/build_pycuda.sh "$python" "$folder"
"$python" -m pip download --quiet --disable-pip-version-check --only-binary :all: --dest "$folder" \
    "$folder"/convgrad-*.whl pytest pytest-xdist hypothesis threadpoolctl
rm "$folder"/numpy-*.whl # the machine's PyTorch comes with its own
ls -l "$folder"
