"""The rules on sizes by which a call stays with PyTorch, because convgrad would not be faster.

Falling back costs about as much as starting a call, so only what PyTorch finishes in a few microseconds is too small.
"""

import math

from convgrad._adapter.fallback import Unsupported
from convgrad.torch._planning.convolution import Convolution
from convgrad.torch._private import has_amx
from convgrad.torch._tensors import Ints

_LEAST_PRODUCTS = 4096
_LEAST_ELEMENTS = 1024
_LEAST_MATRIX = 1 << 16  # weights
_LEAST_IMAGE = 8192  # elements: a group norm plans each image apart
_LEAST_UNFUSED_NORM = 1 << 21  # elements
_LEAST_PRELU = 1 << 16  # elements
_LEAST_CHANNELS_LAST = 8  # channels, which then fill a vector

# For the backend. A chain takes longer to start than PyTorch's own operators do, by about 0.1 ms with a gradient. But
# PyTorch hands all convolutions except those of one small image to oneDNN, which takes longer still.
_LEAST_FOR_ONEDNN = 20_481  # elements of that image
_LEAST_TRAINED_PRODUCTS = 1 << 22  # for such an image
_LEAST_INFERRED_PRODUCTS = 1 << 20  # and with no gradient, unless there is a norm to fuse
_LEAST_TRAINED_ELEMENTS = 1 << 15  # for a chain with no convolution

TOO_SMALL = "it is too small to gain"


def is_small_conv_chain(x: Ints, products: int, *, has_gradient: bool, has_norm: bool) -> bool:
    if x[0] > 1 or math.prod(x) >= _LEAST_FOR_ONEDNN or (has_norm and not has_gradient):
        return products < _LEAST_PRODUCTS
    return products < (_LEAST_TRAINED_PRODUCTS if has_gradient else _LEAST_INFERRED_PRODUCTS)


def is_small_norm_chain(x: Ints, has_gradient: bool) -> bool:
    return math.prod(x) < (_LEAST_TRAINED_ELEMENTS if has_gradient else _LEAST_ELEMENTS)


def expect_faster_conv(convolution: Convolution) -> None:
    if convolution.options.algorithm == "direct":  # which is asked for its plain sums
        return
    w, y = convolution.w_shape, convolution.y_shape
    pixels = y[0] * math.prod(y[2:])
    if pixels * math.prod(w) < _LEAST_PRODUCTS:
        raise Unsupported(TOO_SMALL)
    if pixels == 1 and math.prod(w) == math.prod(w[:2]) >= _LEAST_MATRIX:
        raise Unsupported("it is a matrix times one vector, which is too little work to pack the matrix for")
    if w[1] > 1 and convolution.dtype.itemsize == 2 and has_amx(convolution.dtype):
        raise Unsupported("PyTorch has the processor's matrix unit for this type")


def expect_enough_elements(shape: Ints) -> None:
    if math.prod(shape) < _LEAST_ELEMENTS:
        raise Unsupported(TOO_SMALL)


def expect_faster_prelu(shape: Ints) -> None:
    if math.prod(shape) < _LEAST_PRELU:
        raise Unsupported(TOO_SMALL)


def is_faster_with_channels_last(shape: Ints) -> bool:
    """For an image that may have either order."""
    return shape[1] >= _LEAST_CHANNELS_LAST and math.prod(shape[2:]) > 1


def expect_faster_norm(
    shape: Ints, groups: int, channels_last: bool, *, backward: bool = False, fused: bool = False
) -> None:
    """While an image stays in the cache, PyTorch's norms are about as fast, but for a batch norm's forward pass."""
    expect_enough_elements(shape)
    if groups and math.prod(shape[1:]) < _LEAST_IMAGE:
        raise Unsupported("its images are too small to gain")
    if not fused and (groups or backward) and math.prod(shape) < _LEAST_UNFUSED_NORM * (1 if channels_last else 2):
        raise Unsupported(TOO_SMALL)
