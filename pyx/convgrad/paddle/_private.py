"""Finds the symbols of Paddle's libraries, and registers the kernels."""

import ctypes
from collections.abc import Iterable
from pathlib import Path

import paddle

from convgrad.paddle import _dispatch, _threads
from convgrad.paddle._incubate import repair_resnet_unit
from convgrad.paddle._kernels import KERNELS
from convgrad.paddle._mangling import stock_symbols

DTYPES = ("float32", "float64")


def register_kernels() -> None:
    """Raises RuntimeError, with nothing registered, unless every symbol is there."""
    folder = Path(paddle.__file__).parent / "libs"
    kernels, intel_openmp = folder / "libphi_core.so", folder / "libiomp5.so"
    _dispatch.bind(_find(kernels, _dispatch.SYMBOLS))
    if intel_openmp.exists():
        _threads.bind(_find(intel_openmp, _threads.SYMBOLS))
    registrations = []
    for kernel in KERNELS:
        for dtype in DTYPES:
            stock = _find(kernels, stock_symbols(kernel, dtype) if kernel.stock_function else ())
            registrations.append((kernel, dtype, list(stock.values())))
    for registration in registrations:
        _dispatch.register(*registration)
    repair_resnet_unit()


def _find(path: Path, symbols: Iterable[str]) -> dict[str, int]:
    """The address of each."""
    try:
        library = ctypes.CDLL(str(path))
        return {symbol: ctypes.cast(library[symbol], ctypes.c_void_p).value or 0 for symbol in symbols}
    except (OSError, AttributeError) as error:
        raise RuntimeError(f"this build of Paddle {paddle.__version__} lacks what convgrad needs: {error}") from None
