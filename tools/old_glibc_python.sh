#!/usr/bin/env bash
# Prints the path of a Python that runs on glibc 2.28, as do the processes that it starts. It needs no container.
set -euo pipefail

cd "$(dirname "$0")"
prefix=$(./conda_tools.sh python)
glibc=$(./conda_tools.sh wheel-x86_64)/x86_64-conda-linux-gnu/sysroot/lib64
python=$(realpath "$prefix/bin/python")

if [[ $("$prefix/bin/patchelf" --print-interpreter "$python") != "$glibc"/* ]]; then
    # What is loaded from the start is not sought again, by an extension that would find this machine's.
    "$prefix/bin/patchelf" --add-needed librt.so.1 --add-needed libstdc++.so.6 --add-needed libz.so.1 "$python"
    "$prefix/bin/patchelf" --force-rpath --set-rpath "$glibc:$prefix/lib" "$python"
    "$prefix/bin/patchelf" --set-interpreter "$glibc/ld-2.28.so" "$python"
fi
"$python" -c 'import os; assert os.confstr("CS_GNU_LIBC_VERSION") == "glibc 2.28"'
echo "$python"
