"""Sets and reads the calling thread's floating-point mode."""

import ctypes
import ctypes.util
import platform
from contextlib import contextmanager

import pytest

needs_float_modes = pytest.mark.skipif(
    (platform.system(), platform.machine()) != ("Linux", "x86_64"), reason="knows the layout of fenv_t on x86-64 Linux"
)

# fenv_t as 32-bit words, the last being MXCSR.
Environment = ctypes.c_uint32 * 8
STATUS_FLAGS = 0x3F
MODES = {"default": 0, "flush to zero": 0x8040, "round upward": 0x4000, "round downward": 0x2000}
LIBM = ctypes.CDLL(ctypes.util.find_library("m"))


def current_environment():
    environment = Environment()
    LIBM.fegetenv(environment)
    return environment


def control_bits():
    return current_environment()[-1] & ~STATUS_FLAGS


@contextmanager
def float_mode(name):
    previous, changed = current_environment(), current_environment()
    changed[-1] |= MODES[name]
    LIBM.fesetenv(changed)
    try:
        yield
    finally:
        LIBM.fesetenv(previous)
