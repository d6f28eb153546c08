"""NumPy. Of the convolutions it takes the 1x1 ones, which are matrix products."""

from collections.abc import Callable
from math import prod

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from benchmarks.contenders import Form, Forms
from benchmarks.contenders.taps import tap_indices
from benchmarks.workloads.layers import Columns, Conv, Prelu, Slice
from benchmarks.workloads.operands import Array, Operands
from benchmarks.workloads.problems import Case


def start(threads: int) -> str:
    return np.__version__


def _plain(run: Callable[[], Array]) -> Form:
    return Form(run, lambda result: [result])


def _is_matrix_product(layer: Conv) -> bool:
    return prod(layer.w[2:]) == 1 and layer.groups == 1 and not any(layer.paddings)


def _sampled_cells(case: Case, layer: Conv) -> tuple[slice, ...]:
    steps = [slice(None, None, stride) for stride in layer.strides]
    return (slice(None), *steps) if case.channels_last else (slice(None), slice(None), *steps)


def _matrices(case: Case, image: Array) -> Array:
    return image.reshape(-1, image.shape[-1]) if case.channels_last else image.reshape(*image.shape[:2], -1)


def conv(case: Case, layer: Conv, operands: Operands) -> Forms:
    if not _is_matrix_product(layer):
        return {}
    x, w = operands["x"][_sampled_cells(case, layer)], operands["w"].reshape(layer.w[:2])
    return {"matmul": _plain(lambda: _matrices(case, x) @ w.T if case.channels_last else w @ _matrices(case, x))}


def conv_grad(case: Case, layer: Conv, operands: Operands) -> Forms:
    if not _is_matrix_product(layer):
        return {}
    cells = _sampled_cells(case, layer)
    x, w, dy = operands["x"], operands["w"].reshape(layer.w[:2]), _matrices(case, operands["dy"])

    def run() -> list[Array]:
        sampled = _matrices(case, x[cells])
        dense, dw = (dy @ w, dy.T @ sampled) if case.channels_last else (w.T @ dy, (dy @ sampled.mT).sum(axis=0))
        if dense.size == x.size:
            return [dense, dw]
        dx = np.zeros(x.shape, x.dtype)
        dx[cells] = dense.reshape(dx[cells].shape)
        return [dx, dw]

    return {"matmul": Form(run, list)}


def vol2col(case: Case, layer: Columns, operands: Operands) -> Forms:
    vol = np.moveaxis(operands["x"], -1 if case.channels_last else 0, 0)

    def run() -> Array:
        padded = np.pad(vol, [(0, 0)] + [(layer.padding, layer.padding)] * 3) if layer.padding else vol
        windows = sliding_window_view(padded, (layer.kernel,) * 3, axis=(1, 2, 3))
        strided = windows[:, :: layer.stride, :: layer.stride, :: layer.stride]
        return np.ascontiguousarray(strided.transpose(0, 4, 5, 6, 1, 2, 3))

    return {"strided view": _plain(run)}


def col2vol(case: Case, layer: Columns, operands: Operands) -> Forms:
    col = operands["col"]
    taps = [(cells, col[positions]) for cells, positions in tap_indices(layer)]

    def run() -> Array:
        vol = np.zeros(layer.x, col.dtype)
        for cells, values in taps:
            target = vol[cells]
            target += values
        return np.ascontiguousarray(np.moveaxis(vol, 0, -1)) if case.channels_last else vol

    return {"add per tap": _plain(run)}


def prelu_grad(case: Case, layer: Prelu, operands: Operands) -> Forms:
    shape = (-1, layer.x[1], 1) if case.channels_last else (*layer.x[:2], -1)
    x, dy, alpha = operands["x"].reshape(shape), operands["dy"].reshape(shape), operands["alpha"][:, None]

    def run() -> list[Array]:
        # Arithmetic on the mask, since np.where mispredicts a branch on every other element.
        slope = (x <= 0) * (alpha - 1)
        slope += 1
        slope *= dy
        return [slope, np.einsum("ncs,ncs->c", np.minimum(x, 0), dy)]

    return {"mask": Form(run, list)}


def slice_grad(case: Case, layer: Slice, operands: Operands) -> Forms:
    dy, index, margins = operands["dy"], layer.index, layer.margins

    def assign() -> Array:
        dx = np.zeros(layer.x, dy.dtype)
        dx[index] = dy
        return dx

    return {"pad": _plain(lambda: np.pad(dy, margins)), "zeros and assignment": _plain(assign)}
