"""Seeded operands, which every process makes for itself at the speed of a copy."""

import zlib
from functools import cache
from math import prod
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from benchmarks.workloads.layers import Norm, Shape
from benchmarks.workloads.problems import Problem

Array = NDArray[Any]
Operands = dict[str, Array]

PERIOD = 262_147  # a prime, so that the repeats line up with no axis
ALIGNMENT = 64


@cache
def _noise(name: str, dtype: str) -> Array:
    values = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(PERIOD)
    return values.astype(ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype)


def _repeat(noise: Array, shape: Shape) -> Array:
    size = prod(shape) * noise.itemsize
    raw = np.empty(size + ALIGNMENT, np.uint8)
    offset = -raw.ctypes.data % ALIGNMENT
    flat = raw[offset : offset + size].view(noise.dtype)
    for start in range(0, flat.size, PERIOD):
        flat[start : start + PERIOD] = noise[: flat.size - start]
    return flat.reshape(shape)


def normal_noise(name: str, shape: Shape, dtype: str = "float32") -> Array:
    """The name seeds it."""
    return _repeat(_noise(name, dtype), shape)


def make_operands(problem: Problem) -> Operands:
    return {name: normal_noise(name, shape, problem.dtype) for name, shape in problem.operand_shapes().items()}


def norm_operands(norm: Norm, layout: str) -> list[Array]:
    """x and dy, with the layout's order in memory, but with their channels as the second axis."""
    if layout == "channels_first":
        return [normal_noise(name, norm.x) for name in ("x", "dy")]
    return [np.moveaxis(normal_noise(name, (norm.x[0], *norm.x[2:], norm.x[1])), -1, 1) for name in ("x", "dy")]


def uniform_noise(*shape: int) -> Array:
    """From 0 to 1, in float32. The shape seeds it."""
    return np.random.default_rng(shape).random(shape, np.float32)
