"""Sets and reads the calling thread's floating-point mode."""

import ctypes
import ctypes.util
import platform
from contextlib import contextmanager

import pytest

needs_float_modes = pytest.mark.skipif(
    platform.system() != "Linux" or platform.machine() not in ("x86_64", "aarch64"),
    reason="knows the layout of fenv_t on Linux, for x86-64 and aarch64",
)

# fenv_t as 32-bit words. The mode is in FPCR, the first on aarch64, or in MXCSR, the last on x86-64.
Environment = ctypes.c_uint32 * 8
if platform.machine() == "aarch64":
    MODE_WORD, STATUS_FLAGS = 0, 0
    MODES = {"default": 0, "flush to zero": 1 << 24, "round upward": 1 << 22, "round downward": 1 << 23}
else:
    MODE_WORD, STATUS_FLAGS = 7, 0x3F
    MODES = {"default": 0, "flush to zero": 0x8040, "round upward": 0x4000, "round downward": 0x2000}
LIBM = ctypes.CDLL(ctypes.util.find_library("m"))


def current_environment():
    environment = Environment()
    LIBM.fegetenv(environment)
    return environment


def control_bits():
    return current_environment()[MODE_WORD] & ~STATUS_FLAGS


@contextmanager
def float_mode(name):
    previous, changed = current_environment(), current_environment()
    changed[MODE_WORD] |= MODES[name]
    LIBM.fesetenv(changed)
    try:
        yield
    finally:
        LIBM.fesetenv(previous)
