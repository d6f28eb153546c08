"""What happens where a part is missing."""

import os
import shutil

from support.processes import python_output

REPORT = """
    import numpy as np, convgrad

    class OnDevice:
        __cuda_array_interface__ = {"version": 3, "shape": (1,), "typestr": "<f4", "data": (4096, False)}

    print(convgrad.cuda.is_available())
    convgrad.show_config()
    for call in (
        lambda: convgrad.cuda.to_device(np.ones(1)),
        lambda: convgrad.BatchNorm.identity(1, device="cuda"),
        lambda: convgrad.prelu(OnDevice(), 0.5),
    ):
        try:
            call()
        except (RuntimeError, TypeError) as error:
            print(error)
"""


def assert_names_the_remedy(remedy, prelude="", **variables):
    report = python_output(f"\n    {prelude}{REPORT}", **variables)
    assert report.startswith("False")
    assert report.count(remedy) == 4, report


def test_without_pycuda():
    assert_names_the_remedy('"cuda" extra', "import sys; sys.modules['pycuda'] = None")


def test_without_a_driver(emulator):
    assert_names_the_remedy("install the NVIDIA driver", LD_LIBRARY_PATH="")


def test_without_a_gpu(gpu):
    assert_names_the_remedy("CUDA_VISIBLE_DEVICES", CUDA_VISIBLE_DEVICES="")


def test_without_nvcc(gpu):
    path = [folder for folder in os.get_exec_path() if not shutil.which("nvcc", path=folder)]
    assert_names_the_remedy("install the CUDA toolkit", PATH=os.pathsep.join(path))


def test_the_cpu_library_loads_neither_pycuda_nor_the_driver():
    source = """
        import sys, numpy as np, convgrad
        convgrad.resnet_unit(np.ones((2, 1, 3)), np.ones((1, 1, 1)), convgrad.BatchNorm.identity(1))[1].unpack_mask()
        print("pycuda" in sys.modules, "libcuda" in open("/proc/self/maps").read())
    """
    assert python_output(source) == "False False"
