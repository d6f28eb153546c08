"""Builds the C and the Cython example against the convgrad under test, and holds them to the facade's bits."""

import os
import shutil
import subprocess
import sys
from math import prod
from pathlib import Path

import numpy as np
import pytest

import convgrad
from support.accuracy import same_bits
from support.processes import IMPORT_PATH, TIMEOUT_SECONDS, python_output

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
# The compiler would run under the preloaded sanitizer too.
pytestmark = pytest.mark.no_sanitizer


def run_in(folder, *command):
    """As if this environment were active."""
    path = os.pathsep.join((str(Path(sys.executable).parent), os.environ["PATH"]))
    environment = os.environ | {"PATH": path, "PYTHONPATH": IMPORT_PATH}
    process = subprocess.run(command, cwd=folder, env=environment, capture_output=True, timeout=TIMEOUT_SECONDS)
    assert process.returncode == 0, process.stderr.decode()


def test_the_c_program(tmp_path):
    folder = shutil.copytree(EXAMPLES / "c", tmp_path / "c")
    run_in(folder, "make", "--always-make", "CPPFLAGS=-Werror")
    run_in(folder, "./gradients", "out.bin")
    image, filters = (4, 32, 28, 28), (48, 32, 3, 3)
    shapes = [image, filters, (4, 48, 28, 28), image, filters]
    for job in np.fromfile(folder / "out.bin", np.float32).reshape(4, -1):
        parts = np.split(job, np.cumsum([prod(shape) for shape in shapes[:-1]]))
        x, w, dy, *gradients = map(np.reshape, parts, shapes)
        assert x.std() > 0.1
        assert all(map(same_bits, gradients, convgrad.conv_grad(x, w, dy, padding="same")))


def test_the_cython_module(tmp_path):
    folder = shutil.copytree(EXAMPLES / "cython", tmp_path / "cython")
    run_in(folder, sys.executable, "setup.py", "build_ext", "--inplace", "--force")
    source = """
        import numpy as np
        import convgrad, filters

        rng = np.random.default_rng(0)
        image, w = rng.normal(size=(2, 8, 30, 31)), rng.normal(size=(8, 8, 3, 3))
        expected = image
        for _ in range(4):
            expected = convgrad.conv(expected, w, padding="same")
        filters.diffuse(image, w, np.empty_like(image), 2)
        print(image.tobytes() == expected.tobytes())
        try:
            filters.diffuse(image, w, image, 1)
        except ValueError as error:
            print(error)
    """
    same, message = python_output(source, folder).splitlines()
    assert same == "True"
    assert "shares memory" in message
