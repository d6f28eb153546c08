"""What happens where a part is missing or unfit, and with several GPUs."""

import os
import shutil
import sys

import pytest

import convgrad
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


def test_without_the_host_compiler(gpu, tmp_path):
    (tmp_path / "python3").symlink_to(os.path.realpath(sys.executable))  # for the emulator's stand-in for nvcc
    path = [folder for folder in os.get_exec_path() if not shutil.which("gcc", path=folder)]
    assert_names_the_remedy("install a g++", PATH=os.pathsep.join([str(tmp_path), *path]))


@pytest.mark.parametrize(
    ("variables", "remedy"),
    [
        ({"CUDA_EMULATOR_DRIVER_VERSION": "12000"}, "driver is for CUDA 12.0; install one for 12.1"),
        ({"CUDA_EMULATOR_GPUS": "75,70"}, "GPU 1 has compute capability 7.0; use one with 8.0"),
        ({"CUDA_EMULATOR_GPUS": "990"}, "install a newer CUDA toolkit"),
    ],
)
def test_with_an_unfit_driver_or_gpu(emulator, variables, remedy):
    assert_names_the_remedy(remedy, **variables)


@pytest.mark.parametrize(("release", "remedy"), [("11.8", "the toolkit of 12.1"), ("99.0", "install one for nvcc's")])
def test_with_an_unfit_toolkit(gpu, tmp_path, release, remedy):
    (tmp_path / "nvcc").write_text(f"#!/bin/sh\necho Cuda compilation tools, release {release}, V{release}.89\n")
    (tmp_path / "nvcc").chmod(0o755)
    assert_names_the_remedy(remedy, PATH=f"{tmp_path}{os.pathsep}{os.environ['PATH']}")


def test_an_old_gpu_beside_a_fit_one(emulator):
    source = """
        import numpy as np, convgrad
        print(convgrad.prelu(convgrad.cuda.to_device(np.ones(1)), 1).__dlpack_device__()[1])
        import pycuda.autoprimaryctx
        try:
            convgrad.cuda.to_device(np.ones(1))
        except RuntimeError as error:
            print(error)
    """
    assert python_output(source, CUDA_EMULATOR_GPUS="75,90").startswith("1\nGPU 0 has compute capability 7.5")


def test_each_gpu_works_in_its_own_context_and_the_callers_stays_current(emulator):
    source = """
        import ctypes, numpy as np, pycuda.autoprimaryctx, pytest, convgrad
        from convgrad._gpu.runtime import driver

        class Producer:
            def __init__(self, array):
                self.array, self.__dlpack_device__ = array, array.__dlpack_device__

            def __dlpack__(self, **options):
                assert driver.current_ordinal() == self.__dlpack_device__()[1]  # as PyTorch demands
                return self.array.__dlpack__(**options)

        arrays = []
        for ordinal in 0, 1:
            ctypes.CDLL("libcuda.so.1").cuCtxSetCurrent(driver.primary_context(ordinal))  # as cudaSetDevice does
            arrays.append(convgrad.cuda.to_device(np.float32([[-4, 4], [-8, 8]])))
        for current in 1, 0:
            ctypes.CDLL("libcuda.so.1").cuCtxSetCurrent(driver.primary_context(current))
            for x in arrays:
                named = type("Named", (), {"__cuda_array_interface__": x.__cuda_array_interface__})()
                for operand in x, Producer(x), named:
                    y = convgrad.prelu(operand, 0.5)
                    assert y.__dlpack_device__() == x.__dlpack_device__()
                    assert y[:, 0].get().tolist() == [-2, -4] and y.T.reshape(4, order="F").shape == (4,)
                    assert driver.current_ordinal() == current
        with pytest.raises(TypeError, match="on GPUs"):
            convgrad.prelu_grad(arrays[0], 0.5, arrays[1])
        print("done")
    """
    assert python_output(source, CUDA_EMULATOR_GPUS="90,80") == "done"


@pytest.mark.parametrize(("value", "error"), [(None, TypeError), ("0", TypeError), (-1, ValueError), (2, ValueError)])
def test_what_is_no_stream_is_refused(value, error):
    with pytest.raises(error, match="stream is"):
        convgrad.cuda.stream(value)


def test_what_is_no_allocator_is_refused():
    with pytest.raises(TypeError, match="allocator is of type int"):
        convgrad.cuda.stream(0, allocator=1)


def test_the_cpu_library_loads_neither_pycuda_nor_the_driver():
    source = """
        import sys, numpy as np, convgrad
        convgrad.resnet_unit(np.ones((2, 1, 3)), np.ones((1, 1, 1)), convgrad.BatchNorm.identity(1))[1].unpack_mask()
        convgrad.cuda.empty_cache()
        print("pycuda" in sys.modules, "libcuda" in open("/proc/self/maps").read())
    """
    assert python_output(source) == "False False"
