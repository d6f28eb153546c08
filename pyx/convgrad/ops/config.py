"""Facts about this installation."""

import os

from convgrad._cpu.runtime import cores, processor
from convgrad._gpu.runtime.availability import obstacle
from convgrad._version import __version__


def get_include() -> str:
    """Return the folder that holds ``convgrad.h``."""
    package = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    installed = os.path.join(package, "include")
    if os.path.isfile(os.path.join(installed, "convgrad.h")):
        return installed
    # In a source checkout the header lies beside pyx/.
    return os.path.join(os.path.dirname(os.path.dirname(package)), "include")


def show_config() -> None:
    """Print the version, the instruction set, the thread count, the OpenMP runtime and the GPU."""
    caches = ", ".join(f"L{level} {size // 1024} KiB" for level, size in enumerate(processor.cache_bytes(), 1))
    print(f"convgrad {__version__}")
    print(f"instruction set: {processor.instruction_set()} (available: {', '.join(processor.instruction_sets())})")
    print(f"caches: {caches}")
    print(f"threads: {cores.thread_count()}")
    print(f"OpenMP runtime: {cores.openmp_runtime()}")
    print(f"GPU: {_describe_gpu()}")


def _describe_gpu() -> str:
    if reason := obstacle():
        return f"not available: {reason}"
    from convgrad._gpu.runtime.device import open_device

    try:
        device = open_device()
    except RuntimeError as error:
        return f"the current one is not available: {error}"
    return f"{device.name} ({device.architecture})"
