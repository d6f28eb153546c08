"""A convolution as a matrix that is never formed."""

import math
import operator
from typing import Any

import numpy as np

from convgrad.ndimage._stencil import Array, Stencil


def convolution_operator(weights: Any, shape: Any, mode: str = "reflect") -> Any:
    """Return a ``scipy.sparse.linalg.LinearOperator`` for `convolve`, on flattened arrays of `shape`.

    Its ``rmatvec`` is the exact adjoint, borders included. Its type is that of `weights`, or float64 for integers. A
    product has the type that this and the vector's promote to. PyLops takes it through ``pylops.aslinearoperator``.
    """
    from scipy.sparse.linalg import LinearOperator

    lengths = tuple(map(operator.index, shape if np.ndim(shape) else [shape]))
    if min(lengths, default=0) < 1:
        raise ValueError(f"shape is {shape}; expected one or more lengths, each at least 1")
    stencil = Stencil.read(weights, len(lengths), mode, 0, None, convolves=True)
    dtype = np.promote_types(stencil.weights.dtype, np.float64 if stencil.weights.dtype.kind in "biu" else np.float32)
    stencil = stencil._replace(weights=stencil.weights.astype(dtype))

    def multiply(vector: Array, adjoint: bool) -> Array:
        result = np.empty(lengths, np.promote_types(dtype, vector.dtype))
        stencil.apply(np.asarray(vector).reshape(lengths), result, adjoint)
        return result.ravel()

    products = {"matvec": lambda x: multiply(x, False), "rmatvec": lambda y: multiply(y, True)}
    return LinearOperator((math.prod(lengths),) * 2, dtype=dtype, **products)
