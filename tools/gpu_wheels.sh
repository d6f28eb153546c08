#!/usr/bin/env bash
# tools/gpu_wheels.sh PYTHON: gathers in build/gpu-wheels all that tools/gpu_check.sh installs, for an offline machine
# with that version of Python. convgrad's own wheel must be in wheels/ already.
set -euo pipefail

cd "$(dirname "$0")/.."
folder=build/gpu-wheels
rm -rf "$folder"
tools/build_pycuda.sh "$1" "$folder"
"$1" -m pip download --quiet --disable-pip-version-check --only-binary :all: --dest "$folder" \
    wheels/convgrad-*.whl pytest pytest-xdist hypothesis threadpoolctl
rm "$folder"/numpy-*.whl # the machine's PyTorch comes with its own
ls -l "$folder"
