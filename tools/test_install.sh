#!/usr/bin/env bash
# Installs from source as a user would, into empty environments, and tries each away from the checkout.
set -euo pipefail

checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

for source in "$checkout" "git+file://$checkout"; do
    "${PYTHON:-python3}" -m venv --clear venv
    venv/bin/pip install --quiet --disable-pip-version-check --no-cache-dir "$source"
    venv/bin/python -I "$checkout/tools/check_install.py"
done
