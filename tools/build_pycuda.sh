#!/usr/bin/env bash
# tools/build_pycuda.sh PYTHON FOLDER: leaves in FOLDER a PyCUDA wheel for PYTHON, and the wheels that it needs.
# Unlike `pip install pycuda`, it works with nvcc alone: no driver and no cuRAND.
set -euo pipefail

python=$1
folder=$(realpath -m "$2")
toolkit=$(nvcc --dryrun -E -x cu /dev/null 2>&1 | sed -n 's/^#\$ TOP=//p')
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
export PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_QUIET=1

cd "$scratch"
"$python" -m venv tools
tools/bin/pip install setuptools wheel 'numpy>=2'
tools/bin/pip download --no-deps --no-binary pycuda --no-build-isolation pycuda==2026.1
mkdir source
tar --extract --file pycuda-*.tar.gz --strip-components 1 --directory source

# The linker only has to record the driver's name.
cc -shared -x c /dev/null -Wl,-soname,libcuda.so.1 -o libcuda.so
cat >source/siteconf.py <<CONFIGURATION
CUDA_ROOT = "$toolkit"
CUDA_ENABLE_CURAND = False
CUDADRV_LIB_DIR = ["$scratch"]
CXXFLAGS = ["-O1", "-g0", "-w"]
CONFIGURATION
LDFLAGS="-s -Wl,--no-as-needed" tools/bin/pip wheel --no-build-isolation --wheel-dir "$folder" ./source
