"""Checks that the convgrad installed in this environment is complete and computes a gradient."""

import sys
from pathlib import Path

import numpy as np

import convgrad

package = Path(convgrad.__file__).parent
assert package.is_relative_to(sys.prefix), f"{package} is outside {sys.prefix}"
assert (package / "py.typed").is_file()
assert Path(convgrad.get_include(), "convgrad.h").is_file()
assert any(package.rglob("*.pyi")), "the extensions' stubs are missing"

x, w, dy = np.ones((1, 1, 3)), np.ones((1, 1, 2)), np.ones((1, 1, 2))
dx, dw = convgrad.conv_grad(x, w, dy)
assert dx.tolist() == [[[1, 2, 1]]]
assert dw.tolist() == [[[2, 2]]]
convgrad.show_config()
