#!/usr/bin/env bash
# wheels/build.sh [x86_64|aarch64|host]: makes an sdist, and from it a manylinux wheel.
#
# A wheel for an architecture, by default this machine's, is built with conda-forge's GCC against glibc 2.28. `host` uses
# this machine's compiler and glibc. A wheel that runs here is tried as a user would, and left in wheels/. Another goes
# to wheels/ARCHITECTURE/, so that wheels/*.whl can always be installed. WHEELS names a folder instead of these.
set -euo pipefail

cd "$(dirname "$0")/.."
checkout=$PWD
python=${PYTHON:-python3}
here=$(uname -m)
target=${1:-$here}
[[ $target =~ ^(x86_64|aarch64|host)$ ]] || { echo "usage: $0 [x86_64|aarch64|host]" >&2; exit 2; }
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
export PIP_DISABLE_PIP_VERSION_CHECK=1 LDFLAGS="-s ${LDFLAGS:-}"
unset PYTHONPATH

if [[ $target != @(host|$here) && $("$python" -VV) == *free-threading* ]]; then
    echo "$0: a wheel for free-threaded Python must be built on its own architecture" >&2
    exit 1
fi

tag=manylinux
if [[ $target == host ]]; then
    target=$here
elif tools=$(tools/conda_tools.sh "wheel-$target"); then
    tag='manylinux_2_(1[0-9]|2[0-8])_'
    # The extensions use the stable ABI, so this machine's Python can drive a build for another.
    export CC=$tools/bin/$target-conda-linux-gnu-gcc
    export LDSHARED="$CC -shared" AUDITWHEEL_LD_LIBRARY_PATH
    AUDITWHEEL_LD_LIBRARY_PATH=$(dirname "$(realpath "$("$CC" -print-file-name=libgomp.so)")")
    # Debian's pyconfig.h includes one for the architecture from outside the sysroot. Elsewhere this link goes unused.
    mkdir -p "$scratch/include/$target-linux-gnu"
    ln -s "/usr/include/$here-linux-gnu"/python3* "$scratch/include/$target-linux-gnu"
    export CPPFLAGS="-I$scratch/include ${CPPFLAGS:-}"
elif (($# == 0)); then
    notice="micromamba could not install conda-forge's compiler, so this wheel is for systems as new as this one."
else
    echo "$0: a wheel for $target needs micromamba, and conda-forge's compiler" >&2
    exit 1
fi

"$python" -m venv "$scratch/tools"
"$scratch/tools/bin/pip" install --quiet build auditwheel patchelf wheel
"$scratch/tools/bin/python" -m build --outdir "$scratch/built" . >"$scratch/log" 2>&1 || { cat "$scratch/log"; exit 1; }
"$scratch/tools/bin/wheel" tags --remove --platform-tag "linux_$target" "$scratch"/built/*.whl >/dev/null
mkdir "$scratch/repaired"
PATH="$scratch/tools/bin:$PATH" python wheels/repair.py "$scratch"/built/*.whl "$scratch/repaired"
wheel=$(basename "$scratch"/repaired/*.whl)
[[ $wheel =~ $tag && $wheel == *_$target.whl ]] || { echo "$0: $wheel needs too new a system" >&2; exit 1; }

[[ $target == "$here" ]] && destination=wheels || destination=wheels/$target
destination=$(realpath -m "${WHEELS:-$destination}")
cd "$scratch"
if [[ $target == "$here" ]]; then
    "$python" -m venv user
    # With this path there is no compiler.
    PATH="$scratch/user/bin" pip install --quiet --only-binary :all: repaired/*.whl
    PATH="$scratch/user/bin" python -I "$checkout/tools/check_install.py" --wheel repaired/*.whl
fi

mkdir -p "$destination"
rm -f "$destination"/convgrad-*.{whl,tar.gz}
mv built/*.tar.gz repaired/*.whl "$destination"
ls -l "$destination"/convgrad-*
[[ -z ${notice:-} ]] || echo "$notice" >&2
