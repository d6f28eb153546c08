"""Moves arrays to the GPU."""

from typing import Any

from convgrad import _gpu
from convgrad.ops._arrays import is_on_gpu, read_movable
from convgrad.ops._types import ArrayInput


def move_to_gpu(array: ArrayInput) -> Any:
    if reason := _gpu.obstacle():
        raise RuntimeError(f"convgrad cannot use the GPU: {reason}")
    from convgrad._gpu.array import upload

    values = read_movable("array", array)
    return values if is_on_gpu(values) else upload(values)
