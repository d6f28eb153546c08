#!/usr/bin/env bash
# Leaves in wheels/ an sdist and the manylinux wheel built from it, after trying the wheel as a user would.
set -euo pipefail

cd "$(dirname "$0")/.."
checkout=$PWD
python=${PYTHON:-python3}
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
export PIP_DISABLE_PIP_VERSION_CHECK=1
unset PYTHONPATH

"$python" -m venv "$scratch/tools"
"$scratch/tools/bin/pip" install --quiet build auditwheel patchelf wheel
"$scratch/tools/bin/python" -m build --outdir "$scratch/built" . >"$scratch/log" 2>&1 || { cat "$scratch/log"; exit 1; }
mkdir "$scratch/repaired"
PATH="$scratch/tools/bin:$PATH" python wheels/repair.py "$scratch"/built/*.whl "$scratch/repaired"

cd "$scratch"
"$python" -m venv user
# With this path there is no compiler.
PATH="$scratch/user/bin" pip install --quiet --only-binary :all: repaired/*.whl
PATH="$scratch/user/bin" python -I "$checkout/tools/check_install.py" --wheel repaired/*.whl

rm -f "$checkout"/wheels/convgrad-*.{whl,tar.gz}
mv built/*.tar.gz repaired/*.whl "$checkout/wheels"
ls -l "$checkout"/wheels/convgrad-*
