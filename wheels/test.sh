#!/usr/bin/env bash
# wheels/test.sh oldest|newest [PYTEST ARGUMENTS]: runs the tests on the built wheel, in a new environment of $PYTHON
# that has the oldest or the newest dependencies that the wheel accepts. WHEELS names its folder, if that is not wheels/.
set -euo pipefail

cd "$(dirname "$0")/.."
age=${1:-}
[[ $age == oldest || $age == newest ]] || { echo "usage: $0 oldest|newest [PYTEST ARGUMENTS]" >&2; exit 2; }
shift
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
unset PYTHONPATH

"${PYTHON:-python3}" -m venv "$scratch"
"$scratch/bin/python" - "$age" >"$scratch/requirements.txt" <<'PYTHON'
import sys, tomllib

with open("pyproject.toml", "rb") as file:
    project = tomllib.load(file)
print(*project["dependency-groups"]["test"], *project["build-system"]["requires"], sep="\n")
if sys.argv[1] == "oldest":
    print(*(floor.replace(">=", "==") for floor in project["project"]["dependencies"]), sep="\n")
PYTHON
"$scratch/bin/pip" install --quiet --disable-pip-version-check --requirement "$scratch/requirements.txt" "${WHEELS:-wheels}"/*.whl
"$scratch/bin/python" -c 'import os, sys, numpy, ml_dtypes
print(sys.version, os.confstr("CS_GNU_LIBC_VERSION"), "numpy", numpy.__version__, "ml_dtypes", ml_dtypes.__version__)'
"$scratch/bin/pytest" "$@"
