"""Picks the kernels that serve an array."""

from typing import Any

from convgrad import _bind
from convgrad.ops._arrays import is_on_gpu
from convgrad.ops._types import Array


def kernels_for(array: Array) -> Any:
    """`_bind`, or its twin for the GPU. Either refuses an operand that is in the other's memory."""
    if not is_on_gpu(array):
        return _bind
    from convgrad._gpu import calls

    return calls
