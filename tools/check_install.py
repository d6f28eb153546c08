"""Checks that the convgrad installed in this environment is complete, and runs the README's example on it."""

import argparse
import re
import shutil
import sys
import sysconfig
from importlib.metadata import entry_points
from pathlib import Path

import numpy as np

import convgrad

README = Path(__file__).resolve().parents[1] / "README.md"
LARGEST_WHEEL = 5_000_000
PACKAGE = Path(convgrad.__file__).resolve().parent
IS_FREE_THREADED = sysconfig.get_config_var("Py_GIL_DISABLED")
SUFFIX = sysconfig.get_config_var("EXT_SUFFIX") if IS_FREE_THREADED else ".abi3.so"


def check_files() -> None:
    assert PACKAGE.is_relative_to(Path(sys.prefix).resolve()), f"{PACKAGE} is outside {sys.prefix}"
    for name in (
        "py.typed",
        "capi.pxd",
        "_bind/__init__.pyi",
        "_gpu/runtime/structs.py",
        "torch/__init__.py",
        "torch/_backend/__init__.py",
        f"torch/_bridge{SUFFIX}",
        f"jax/_handler{SUFFIX}",
        "dask/__init__.py",
        "_launcher/startup/sitecustomize.py",
        "cuda_src/conv_mma.cu",
        Path(convgrad.get_include(), "convgrad.h"),
    ):
        assert (PACKAGE / name).is_file(), f"{name} is missing"
    assert "convgrad" in entry_points(group="torch_dynamo_backends").names


def check_results() -> None:
    x, w, dy = np.ones((1, 1, 3)), np.ones((1, 1, 2)), np.ones((1, 1, 2))
    dx, dw = convgrad.conv_grad(x, w, dy)
    assert dx.tolist() == [[[1, 2, 1]]]
    assert dw.tolist() == [[[2, 2]]]
    with convgrad.threads(3):
        assert np.all(convgrad.conv(np.ones((8, 32, 40, 40)), np.ones((32, 32, 2, 2))) == 128)
    example, *_ = re.findall(r"```python\n(.*?)```", README.read_text("utf-8"), re.DOTALL)
    exec(example, {})


def check_wheel(wheel: Path) -> None:
    assert not any(map(shutil.which, ("cc", "gcc"))), "a compiler is on the path"
    assert ("t-manylinux" if IS_FREE_THREADED else "-cp311-abi3-manylinux") in wheel.name
    assert wheel.stat().st_size < LARGEST_WHEEL
    assert any(PACKAGE.parent.glob("convgrad-*.dist-info/licenses/libgomp/NOTICE.txt"))
    loaded = set(re.findall(r"/.*libgomp.*", Path("/proc/self/maps").read_text()))
    assert loaded == {f"{PACKAGE}.libs/libgomp.so.1"}, f"expected the bundled libgomp alone; found {loaded}"


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--wheel", type=Path, help="the repaired wheel that was installed")
arguments = parser.parse_args()
check_files()
check_results()
if arguments.wheel:
    check_wheel(arguments.wheel)
convgrad.show_config()
