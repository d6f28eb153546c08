"""NumPy. Of the convolutions it takes the 1x1 ones, which are matrix products."""

from math import prod

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from benchmarks.contenders.taps import tap_indices
from benchmarks.measure.suite import TimedCall
from benchmarks.workloads.layers import Columns, Conv, Prelu, Slice
from benchmarks.workloads.operands import Array, Operands
from benchmarks.workloads.problems import Problem


def start(threads: int) -> None:
    """Its BLAS has read the number of threads from the environment."""


def _is_matrix_product(layer: Conv) -> bool:
    return prod(layer.w[2:]) == 1 and layer.groups == 1 and not any(layer.paddings)


def _sampled_cells(problem: Problem, layer: Conv) -> tuple[slice, ...]:
    steps = [slice(None, None, stride) for stride in layer.strides]
    return (slice(None), *steps) if problem.channels_last else (slice(None), slice(None), *steps)


def _matrices(problem: Problem, image: Array) -> Array:
    return image.reshape(-1, image.shape[-1]) if problem.channels_last else image.reshape(*image.shape[:2], -1)


def conv(problem: Problem, layer: Conv, operands: Operands) -> TimedCall | None:
    if not _is_matrix_product(layer):
        return None
    x, w = operands["x"][_sampled_cells(problem, layer)], operands["w"].reshape(layer.w[:2])
    return TimedCall(lambda: _matrices(problem, x) @ w.T if problem.channels_last else w @ _matrices(problem, x))


def conv_grad(problem: Problem, layer: Conv, operands: Operands) -> TimedCall | None:
    if not _is_matrix_product(layer):
        return None
    cells = _sampled_cells(problem, layer)
    x, w, dy = operands["x"], operands["w"].reshape(layer.w[:2]), _matrices(problem, operands["dy"])

    def run() -> list[Array]:
        sampled = _matrices(problem, x[cells])
        dense, dw = (dy @ w, dy.T @ sampled) if problem.channels_last else (w.T @ dy, (dy @ sampled.mT).sum(axis=0))
        if dense.size == x.size:
            return [dense, dw]
        dx = np.zeros(x.shape, x.dtype)
        dx[cells] = dense.reshape(dx[cells].shape)
        return [dx, dw]

    return TimedCall(run)


def vol2col(problem: Problem, layer: Columns, operands: Operands) -> TimedCall:
    vol = np.moveaxis(operands["x"], -1 if problem.channels_last else 0, 0)

    def run() -> Array:
        padded = np.pad(vol, [(0, 0)] + [(layer.padding, layer.padding)] * 3) if layer.padding else vol
        windows = sliding_window_view(padded, (layer.kernel,) * 3, axis=(1, 2, 3))
        strided = windows[:, :: layer.stride, :: layer.stride, :: layer.stride]
        return np.ascontiguousarray(strided.transpose(0, 4, 5, 6, 1, 2, 3))

    return TimedCall(run)


def col2vol(problem: Problem, layer: Columns, operands: Operands) -> TimedCall:
    col = operands["col"]
    taps = [(cells, col[positions]) for cells, positions in tap_indices(layer)]

    def run() -> Array:
        vol = np.zeros(layer.x, col.dtype)
        for cells, values in taps:
            target = vol[cells]
            target += values
        return np.ascontiguousarray(np.moveaxis(vol, 0, -1)) if problem.channels_last else vol

    return TimedCall(run)


def prelu_grad(problem: Problem, layer: Prelu, operands: Operands) -> TimedCall:
    shape = (-1, layer.x[1], 1) if problem.channels_last else (*layer.x[:2], -1)
    x, dy, alpha = operands["x"].reshape(shape), operands["dy"].reshape(shape), operands["alpha"][:, None]

    def run() -> list[Array]:
        # Arithmetic on the mask, since np.where mispredicts a branch on every other element.
        slope = (x <= 0) * (alpha - 1)
        slope += 1
        slope *= dy
        return [slope, np.einsum("ncs,ncs->c", np.minimum(x, 0), dy)]

    return TimedCall(run)


def slice_grad(problem: Problem, layer: Slice, operands: Operands) -> TimedCall:
    dy, margins = operands["dy"], layer.margins
    return TimedCall(lambda: np.pad(dy, margins))


def slice_grad_by_assignment(problem: Problem, layer: Slice, operands: Operands) -> TimedCall:
    dy, index = operands["dy"], layer.index

    def assign() -> Array:
        dx = np.zeros(layer.x, dy.dtype)
        dx[index] = dy
        return dx

    return TimedCall(assign)
