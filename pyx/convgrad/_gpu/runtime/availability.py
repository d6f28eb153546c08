"""Which GPUs can be used, and why the others cannot. It loads without PyCUDA."""

import functools
import importlib
import os
import re
import shutil
import subprocess

_OLDEST_CAPABILITY = (8, 0)
_OLDEST_CUDA = (12, 1)  # the first whose kernels take arguments of over 4 KiB


@functools.cache
def obstacle() -> str | None:
    """Why no GPU can be used, with the remedy; None if one can."""
    try:
        driver = importlib.import_module("pycuda.driver")
    except ModuleNotFoundError:
        return 'PyCUDA is not installed; install convgrad with its "cuda" extra'
    except ImportError as error:
        return f"PyCUDA cannot be loaded ({error}); install the NVIDIA driver"
    try:
        driver.init()
        driver.Device(0)
    except driver.Error as error:
        return f"the NVIDIA driver finds no GPU ({error}); check nvidia-smi and CUDA_VISIBLE_DEVICES"
    supported = divmod(driver.get_driver_version() // 10, 100)
    if supported < _OLDEST_CUDA:
        return f"the NVIDIA driver is for CUDA {_dotted(supported)}; install one for {_dotted(_OLDEST_CUDA)} or later"
    if shutil.which("nvcc") is None:
        return "nvcc is not on the PATH; install the CUDA toolkit and add its bin folder"
    release = re.search(r"release (\d+)\.(\d+)", _ask_nvcc("--version"))
    if release is None:
        return "nvcc does not run; install the CUDA toolkit again"
    toolkit = int(release[1]), int(release[2])
    if toolkit < _OLDEST_CUDA:
        return f"nvcc is of CUDA {_dotted(toolkit)}; install the toolkit of {_dotted(_OLDEST_CUDA)} or later"
    if toolkit[0] > supported[0]:
        return f"the NVIDIA driver is for CUDA {_dotted(supported)}; install one for nvcc's {_dotted(toolkit)}"
    # Even for a cubin, nvcc preprocesses with the host's C++ compiler, and checks its version.
    trial = subprocess.run(["nvcc", "-E", "-x", "cu", os.devnull], capture_output=True, text=True, check=False)
    if trial.returncode != 0:
        complaint = " ".join(trial.stderr.split())
        return f"nvcc cannot use the host's C++ compiler ({complaint}); install a g++ that this toolkit supports"
    reasons = obstacles_by_gpu()
    return None if None in reasons else "; ".join(map(str, reasons))


@functools.cache
def obstacles_by_gpu() -> list[str | None]:
    from pycuda import driver

    known, reasons = _ask_nvcc("--list-gpu-code").split(), list[str | None]()
    for ordinal in range(driver.Device.count()):
        capability = driver.Device(ordinal).compute_capability()
        found = f"GPU {ordinal} has compute capability {_dotted(capability)}"
        if capability < _OLDEST_CAPABILITY:
            reasons.append(f"{found}; use one with {_dotted(_OLDEST_CAPABILITY)} or later")
        elif architecture_of(capability) not in known:
            reasons.append(f"{found}, which this nvcc does not know; install a newer CUDA toolkit")
        else:
            reasons.append(None)
    return reasons


def architecture_of(capability: tuple[int, int]) -> str:
    return "sm_{}{}".format(*capability)


def _dotted(version: tuple[int, int]) -> str:
    return "{}.{}".format(*version)


def _ask_nvcc(option: str) -> str:
    return subprocess.run(["nvcc", option], capture_output=True, text=True, check=False).stdout
