"""The rules on shapes by which a call stays with PyTorch, because convgrad would not be faster.

Handing a call back costs about as much as starting one, so only what PyTorch finishes in a few microseconds is too
small.
"""

import math

import torch

from convgrad.torch._planning.cache import Ints, Left
from convgrad.torch._planning.convolution import Layer

_LEAST_PRODUCTS = 4096
_LEAST_ELEMENTS = 1024
_LEAST_MATRIX = 1 << 16  # weights
_LEAST_IMAGE = 8192  # elements: a group norm plans each image apart
_LEAST_LONE_NORM = 1 << 21  # elements


def _has_matrix_unit(dtype: torch.dtype) -> bool:
    if dtype.itemsize != 2:
        return False
    cpu, bfloat16 = torch.cpu, dtype == torch.bfloat16
    if hasattr(cpu, "get_capabilities"):
        return bool(cpu.get_capabilities().get("amx_bf16" if bfloat16 else "amx_fp16"))
    # PyTorch 2.9 has no public way to ask.
    return bool(cpu._is_amx_tile_supported() if bfloat16 else cpu._is_amx_fp16_supported())


def expect_conv_gain(layer: Layer) -> None:
    if layer.options.algorithm == "direct":  # which is asked for its plain sums
        return
    pixels = layer.y[0] * math.prod(layer.y[2:])
    if pixels * math.prod(layer.w) < _LEAST_PRODUCTS:
        raise Left("it is too small to gain")
    if pixels == 1 and math.prod(layer.w) == math.prod(layer.w[:2]) >= _LEAST_MATRIX:
        raise Left("it is a matrix times one vector, which is too little work to pack the matrix for")
    if layer.w[1] > 1 and _has_matrix_unit(layer.dtype):
        raise Left("PyTorch has the processor's matrix unit for this type")


def expect_elements(shape: Ints) -> None:
    if math.prod(shape) < _LEAST_ELEMENTS:
        raise Left("it is too small to gain")


def expect_norm_gain(
    shape: Ints, groups: int, channels_last: bool, *, backward: bool = False, fused: bool = False
) -> None:
    """While an image stays in the cache, PyTorch's norms are about as fast, but for a batch norm's forward pass."""
    expect_elements(shape)
    if groups and math.prod(shape[1:]) < _LEAST_IMAGE:
        raise Left("its images are too small to gain")
    if not fused and (groups or backward) and math.prod(shape) < _LEAST_LONE_NORM * (1 if channels_last else 2):
        raise Left("it is too small to gain")
