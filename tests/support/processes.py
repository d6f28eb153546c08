"""Runs Python in a fresh process, for whatever is settled at import or would outlive a test."""

import os
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

import convgrad

# Only ends a hang; no test comes near it.
TIMEOUT_SECONDS = 120
IMPORT_PATH = os.pathsep.join(str(Path(file).resolve().parents[1]) for file in (convgrad.__file__, __file__))


def start_script(*arguments, cwd=None, timeout=TIMEOUT_SECONDS, **variables):
    """The finished process. The caller's choice of instruction set and threads is not passed on."""
    path = os.pathsep.join(filter(None, [IMPORT_PATH, os.environ.get("PYTHONPATH")]))
    inherited = {name: value for name, value in os.environ.items() if name not in ("CONVGRAD_ISA", "OMP_NUM_THREADS")}
    return subprocess.run(
        [sys.executable, *arguments],
        env=inherited | {"PYTHONPATH": path, "OPENBLAS_NUM_THREADS": "1"} | variables,
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=timeout,
    )


def start_python(source, cwd=None, **settings):
    return start_script("-c", dedent(source), cwd=cwd, **settings)


def python_output(source, cwd=None, **settings):
    process = start_python(source, cwd, **settings)
    assert process.returncode == 0, process.stderr
    return process.stdout.strip()


def launch(*arguments, **settings):
    """The finished process of `python -m convgrad`."""
    return start_script("-m", "convgrad", *map(str, arguments), **settings)
