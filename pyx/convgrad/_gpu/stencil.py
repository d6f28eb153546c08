"""Launches stencil.cu, for the depthwise layers of networks. Images are lifted, and so is w."""

import math

from convgrad._gpu.epilogue import Epilogue
from convgrad._gpu.runtime.arguments import STENCIL
from convgrad._gpu.runtime.geometry import Geometry
from convgrad._gpu.runtime.launches import THREADS, Launches, ceil_div
from convgrad._gpu.runtime.views import BATCH, CHANNEL, Axis, View
from convgrad._gpu.sweep import Sweep
from convgrad._gpu.totals import add_up, real_type

_CELLS, _STAGES, _SPARE = 2, 4, 8  # as in stencil_rows.cuh
_STRIP_ROWS = 16  # each strip loads the rows of dy above it again
_FILTERS = (1, 3, 3), (1, 5, 5), (1, 7, 7), (3, 3, 3)
_MOST_FILTER_BYTES = 200  # a thread holds the weights, their sums and about as much of dy


def suits(x: View, dy: View, geometry: Geometry) -> bool:
    depth, height, width = axes = geometry.axes
    kernel = tuple([axis.kernel for axis in axes])
    return (
        x.shape[CHANNEL] == dy.shape[CHANNEL] == geometry.groups
        and x.size > 0
        and kernel in _FILTERS
        and math.prod(kernel) * real_type(dy.dtype).itemsize <= _MOST_FILTER_BYTES
        and depth.stride == 1
        and height.stride == width.stride <= 2
        and all(axis.dilation == 1 for axis in axes)
    )


def _staged_bytes(geometry: Geometry, entry_bytes: int) -> int:
    """The size of the stages in stencil_rows.cuh, which fails to compile if this is too little."""
    depth, _, width = geometry.axes
    dy_entries = depth.kernel * (_CELLS + ceil_div(width.kernel, width.stride) - 1)
    x_entries = _CELLS * width.stride**2
    return _STAGES * (dy_entries + x_entries) * (THREADS + _SPARE) * entry_bytes


def forward(launches: Launches, x: View, w: View, y: View, geometry: Geometry, epilogue: Epilogue) -> None:
    """For stride 1."""
    last_tap = sum((length - 1) * step for length, step in zip(w.shape[2:], w.steps[2:], strict=True))
    flipped = w.viewed(w.shape, (*w.steps[:2], *[-step for step in w.steps[2:]]), last_tap)
    axes = [a._replace(input=a.output, output=a.input, before=a.kernel - 1 - a.before) for a in geometry.axes]
    backward(launches, None, flipped, x, y, None, geometry._replace(axes=tuple(axes)), epilogue)


def backward(
    launches: Launches,
    x: View | None,
    w: View | None,
    dy: View,
    dx: View | None,
    dw: View | None,
    geometry: Geometry,
    epilogue: Epilogue,
) -> None:
    """x is given for dw, and w for dx. The epilogue is that of dx, but dw accumulates if dx does."""
    depth, height, width = geometry.axes
    taps, channels = depth.kernel * height.kernel * width.kernel, geometry.groups
    rows, columns = (range(a.before // a.stride, ceil_div(a.before + a.input, a.stride)) for a in (height, width))
    strip_rows = ceil_div(len(rows), ceil_div(len(rows), _STRIP_ROWS))
    images = [image for image in (x, dy, dx) if image]
    in_pairs = taps == 9 and dy.dtype.itemsize < 8 and all(image.has_packs(CHANNEL, 2) for image in images)
    lanes = 2 if in_pairs else 1
    is_staged = dy.dtype.itemsize == 2 and all(image.has_packs(CHANNEL, 8) for image in (x, dy) if image)

    channel = Axis(channels, (1, 0, 0, 0, 0))
    pixels = [
        Axis(ceil_div(len(columns), _CELLS), (0, 0, 0, 0, _CELLS)),
        Axis(ceil_div(len(rows), strip_rows), (0, 0, 0, strip_rows, 0)),
        Axis(depth.input, (0, 0, 1, 0, 0)),
        Axis(dy.shape[BATCH], (0, 1, 0, 0, 0)),
    ]
    axes = [*pixels, channel] if images[0].is_planar and not (in_pairs or is_staged) else [channel, *pixels]
    reach = max(*(view.reach for view in (*images, w, epilogue.bias) if view), *(axis.reach for axis in geometry.axes))
    sums = taps if dw else 0, channels
    sweep = Sweep(launches, axes, dy.dtype, lanes, reach, sums, terms=strip_rows * _CELLS)
    fields = dict(
        x=x,
        w=w,
        dy=dy,
        dx=dx,
        epilogue=epilogue.fields,
        axis=[dict(input=axis.input, output=axis.output, before=axis.before) for axis in geometry.axes],
        first_row=rows.start,
        end_row=rows.stop,
        first_column=columns.start,
        strip_rows=strip_rows,
        sweep=sweep.fields,
    )
    variant = dict(DEPTH_TAPS=depth.kernel, SIDE=width.kernel, STRIDE=width.stride, STAGED=int(is_staged))
    variant |= epilogue.variant
    work_bytes = _staged_bytes(geometry, lanes * dy.dtype.itemsize) if is_staged else 0
    sweep.launch(
        "stencil.cu", "stencil_sums" if dw else "stencil", STENCIL, fields, taps, taps + 1, work_bytes, **variant
    )
    if dw:
        by_tap = dw.transposed((2, 3, 4, 1, 0))
        add_up(launches, sweep.partial_sums(None, by_tap.shape), by_tap, epilogue.accumulate)
