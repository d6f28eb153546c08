"""The GPU: PyCUDA launchers for the kernels of cuda_src. Its modules load only when a GPU is asked for."""

import functools
import importlib
import shutil
from collections.abc import Callable

# What the pickle of a device array names. `convgrad.cuda` sets it to its public `to_device`.
unpickle_array: Callable[..., object]


@functools.cache
def obstacle() -> str | None:
    """Why the GPU cannot be used, with the remedy; None if it can."""
    try:
        driver = importlib.import_module("pycuda.driver")
    except ModuleNotFoundError:
        return 'PyCUDA is not installed; install convgrad with its "cuda" extra'
    except ImportError as error:
        return f"PyCUDA cannot be loaded ({error}); install the NVIDIA driver"
    try:
        driver.init()
        newest = max(driver.Device(ordinal).compute_capability() for ordinal in range(driver.Device.count() or 1))
    except driver.Error as error:
        return f"the NVIDIA driver finds no GPU ({error}); check nvidia-smi and CUDA_VISIBLE_DEVICES"
    if newest < (8, 0):
        return "the GPU has compute capability {}.{}; use one with 8.0 or later".format(*newest)
    if shutil.which("nvcc") is None:
        return "nvcc is not on the PATH; install the CUDA toolkit and add its bin folder"
    return None
