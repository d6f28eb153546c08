#!/usr/bin/env bash
# tools/test_aarch64.sh [PYTEST ARGUMENTS]: cross-compiles convgrad, and tests it under qemu.
# Needs Debian or Ubuntu with gcc-aarch64-linux-gnu and qemu-user. The arm64 Python is unpacked into build/.
set -euo pipefail

cd "$(dirname "$0")/.."
work=$PWD/build/aarch64
root=$work/root
hash aarch64-linux-gnu-gcc qemu-aarch64

unpack_python() {
    local options=(-qq -oAPT::Architecture=arm64 -oAPT::Architectures=arm64 -oAPT::Sandbox::User="$(id -un)"
        -oDir::State::Lists="$work/apt/lists" -oDir::State::status="$work/apt/status" -oDir::Cache="$work/apt"
        -oDebug::NoLocking=1)
    mkdir -p "$work"/apt/{lists,archives}/partial "$root"
    touch "$work/apt/status"
    apt-get "${options[@]}" update
    apt-get "${options[@]}" install --download-only --no-install-recommends python3 libpython3-dev libgomp1 libstdc++6
    for package in "$work"/apt/archives/*.deb; do dpkg --extract "$package" "$root"; done
}

python() { qemu-aarch64 -L "$root" "$root/usr/bin/python3" "$@"; }

[[ -e $work/unpacked ]] || unpack_python
version=$(python -c 'import sys; print("%d.%d" % sys.version_info[:2])')
[[ -e $work/unpacked ]] || .venv/bin/pip install --quiet --disable-pip-version-check --upgrade --target "$work/site" \
    --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 --python-version "$version" \
    --only-binary :all: numpy ml_dtypes pytest hypothesis threadpoolctl
touch "$work/unpacked"

# The extensions use the stable ABI, so the host's Python can drive their build.
CC=aarch64-linux-gnu-gcc LDSHARED="aarch64-linux-gnu-gcc -shared" \
    CPPFLAGS="-I$root/usr/include/python$version -idirafter $root/usr/include" \
    .venv/bin/python setup.py --quiet build --build-base "$work" --build-lib "$work/lib"

export PYTHONPATH=$work/lib:$work/site OPENBLAS_NUM_THREADS=1 CONVGRAD_ISA=neon
python -c 'import convgrad; convgrad.show_config()'
python -m pytest "$@"
