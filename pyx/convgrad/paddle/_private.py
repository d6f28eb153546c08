"""Finds the symbols of Paddle's libraries: to register the kernels, and to quieten its OpenMP runtime."""

import ctypes
import os
from pathlib import Path

import paddle

from convgrad.paddle import _dispatch
from convgrad.paddle._incubate import repair_resnet_unit
from convgrad.paddle._kernels import KERNELS
from convgrad.paddle._mangling import stock_symbols

DTYPES = ("float32", "float64")
USUAL_SPIN_MILLISECONDS = 200  # Intel's default
SHORT_SPIN_MILLISECONDS = 1  # long enough that a run of Paddle's own matrix products finds its threads awake


class PaddleLibrary:
    """Making one registers the kernels. It raises RuntimeError, with none registered, unless every symbol is there."""

    def __init__(self) -> None:
        try:
            self._library = ctypes.CDLL(str(Path(paddle.__file__).parent / "libs/libphi_core.so"))
        except OSError as error:
            raise RuntimeError(f"Paddle {paddle.__version__}'s library of kernels does not open: {error}") from None
        self._register_kernels()

    def _register_kernels(self) -> None:
        addresses = {symbol: self._address(symbol) for symbol in _dispatch.SYMBOLS}
        registrations = []
        for kernel in KERNELS:
            for dtype in DTYPES:
                symbols = stock_symbols(kernel, dtype) if kernel.stock_function else ()
                registrations.append((kernel, dtype, [self._address(symbol) for symbol in symbols]))
        _dispatch.bind(addresses)
        for registration in registrations:
            _dispatch.register(*registration)
        repair_resnet_unit()

    def _address(self, symbol: str) -> int:
        try:
            return ctypes.cast(self._library[symbol], ctypes.c_void_p).value or 0
        except AttributeError:
            raise RuntimeError(
                f"this build of Paddle {paddle.__version__} does not export {symbol}; expected one from PyPI"
            ) from None

    def share_cores(self, with_convgrad: bool) -> None:
        """Paddle's matrix products run on Intel's OpenMP, whose idle threads would spin on the cores of convgrad's.

        A user's own setting stands, and a Paddle that is built without MKL has no such threads.
        """
        if "KMP_BLOCKTIME" not in os.environ and hasattr(self._library, "kmp_set_defaults"):
            milliseconds = SHORT_SPIN_MILLISECONDS if with_convgrad else USUAL_SPIN_MILLISECONDS
            self._library.kmp_set_defaults(b"KMP_BLOCKTIME=%d" % milliseconds)
