#!/usr/bin/env bash
# tools/test_aarch64.sh [PYTEST ARGUMENTS]: tests the wheel in wheels/aarch64/ under qemu.
# Needs Debian or Ubuntu with qemu-user. The arm64 Python is unpacked into build/.
set -euo pipefail

cd "$(dirname "$0")/.."
work=$PWD/build/aarch64
root=$work/root
hash qemu-aarch64

unpack_python() {
    local options=(-qq -oAPT::Architecture=arm64 -oAPT::Architectures=arm64 -oAPT::Sandbox::User="$(id -un)"
        -oDir::State::Lists="$work/apt/lists" -oDir::State::status="$work/apt/status" -oDir::Cache="$work/apt"
        -oDebug::NoLocking=1)
    mkdir -p "$work"/apt/{lists,archives}/partial "$root"
    touch "$work/apt/status"
    apt-get "${options[@]}" update
    apt-get "${options[@]}" install --download-only --no-install-recommends python3 libstdc++6
    for package in "$work"/apt/archives/*.deb; do dpkg --extract "$package" "$root"; done
}

python() { qemu-aarch64 -L "$root" "$root/usr/bin/python3" "$@"; }

add_packages() {
    .venv/bin/pip install --quiet --disable-pip-version-check --upgrade --target "$work/site" --only-binary :all: \
        --platform=manylinux{2014,_2_28}_aarch64 --python-version "$version" "$@"
}

[[ -e $work/unpacked ]] || unpack_python
version=$(python -c 'import sys; print("%d.%d" % sys.version_info[:2])')
[[ -e $work/unpacked ]] || add_packages numpy ml_dtypes pytest hypothesis threadpoolctl
touch "$work/unpacked"
add_packages --no-deps wheels/aarch64/*.whl

export PYTHONPATH=$work/site OPENBLAS_NUM_THREADS=1 CONVGRAD_ISA=neon
python -c 'import convgrad; convgrad.show_config()'
python -m pytest "$@"
