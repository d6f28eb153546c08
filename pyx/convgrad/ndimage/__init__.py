"""Filters for bare arrays, with the arguments of ``scipy.ndimage``. Only the operator needs SciPy."""

from convgrad.ndimage._filters import convolve, correlate
from convgrad.ndimage._operator import convolution_operator

__all__ = ["convolution_operator", "convolve", "correlate"]
