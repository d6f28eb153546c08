#!/usr/bin/env bash
# tools/conda_tools.sh NAME: installs a set of conda-forge's programs into build/conda once, and prints its folder.
set -euo pipefail

case $1 in
wheel-x86_64) packages=(gcc_impl_linux-64=12 sysroot_linux-64=2.28) ;;
wheel-aarch64) packages=(gcc_impl_linux-aarch64=14 sysroot_linux-aarch64=2.28) ;;
gcc9) packages=(gcc_impl_linux-64=9 sysroot_linux-64=2.28) ;;
python) packages=(python=3.11 pip patchelf) ;;
free-threaded) packages=(python-freethreading=3.14 pip) ;;
llvm) packages=(llvm-tools=22) ;;
*) echo "$0: there is no set named $1" >&2 && exit 2 ;;
esac

folder=$(cd "$(dirname "$0")/.." && pwd)/build/conda/$1
if [[ ! -e $folder/installed ]]; then
    rm -rf "$folder"
    micromamba create --quiet --yes --prefix "$folder" --override-channels --channel conda-forge "${packages[@]}" >&2
    touch "$folder/installed"
fi
echo "$folder"
