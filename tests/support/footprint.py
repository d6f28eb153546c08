"""Calls whose memory use is measured. Each builds its operands and results, and returns the call and its filter.

Images are larger than the bound, so that one whole copy, even in 16 bits, shows.
"""

import re
from pathlib import Path

import numpy as np

import convgrad
from support.arrays import BFLOAT16, FIRST, FLOAT16, FLOAT32, LAST, Storage, accumulation_type
from support.layers import Layer

MIB = 2**20
THREADS = 2


def touched(shape, dtype=FLOAT32, order=FIRST, **details):
    """Ones, on pages that are already resident, made with no temporary that would raise the peak."""
    storage = Storage(order, **details)
    return storage.view(np.ones(storage.cells(shape), dtype), shape)


def convolution(layer, dtype=FLOAT32, order=FIRST, **details):
    x, dx, dy = (touched(shape, dtype, order, **details) for shape in (layer.x, layer.x, layer.y))
    w, dw = touched(layer.w, dtype), touched(layer.w, dtype)

    def call():
        convgrad.conv_grad(x, w, dy, wrt=("x", "w", "bias"), out=(dx, dw, None), **layer.options)
        convgrad.conv(x, w, out=dy, accumulate=True, **layer.options)

    return call, w.size * accumulation_type(dtype).itemsize


def fused_unit(mode, dtype, order):
    layer = Layer((5, 8, 1024, 1024), (8, 8, 1, 1))
    x, y, dx, w = *(touched(layer.x, dtype, order) for _ in range(3)), touched(layer.w, dtype)
    shortcut = convgrad.Shortcut(w, convgrad.BatchNorm.identity(8))

    def call():
        _, saved = convgrad.resnet_unit(x, w, convgrad.BatchNorm.identity(8), z=x, shortcut=shortcut, mode=mode, out=y)
        if saved is None:
            return 0
        convgrad.resnet_unit_grad(saved, y, wrt=("x", "w", "scale", "w_z"), out=(dx, None, None, None))
        return saved.conv.nbytes + saved.conv_z.nbytes + saved.mask.nbytes

    return call, 2 * w.size * 4


def normalize(shape, groups, dtype, order):
    x, y, dx = (touched(shape, dtype, order) for _ in range(3))
    bn = convgrad.BatchNorm.identity(shape[1])

    def call():
        norm = convgrad.GroupNorm(bn.scale, bn.bias, groups) if groups else bn
        _, saved = convgrad.normalize(x, norm, z=x, act="silu", out=y)
        convgrad.normalize_grad(saved, y, wrt=("x", "scale"), out=(dx, None))
        return saved.mean.nbytes + saved.invstd.nbytes

    return call, 0


def columns():
    vol, col = touched((1, 2, 21_000_000), FLOAT16, LAST), touched((1, 2, 2, 10_500_000), FLOAT16)

    def call():
        convgrad.vol2col(vol, (2,), stride=2, out=col)
        convgrad.col2vol(col, vol.shape[2:], stride=2, out=vol, accumulate=True)

    return call, 0


def dilated_patches():
    vol, col = touched((1, 32, 127, 128, 128), FLOAT16, LAST), touched((1, 32, 64, 64, 64, 1, 2, 2), FLOAT16)

    def call():
        convgrad.vol2col(vol, 64, dilation=2, out=col)

    return call, 0


def slices():
    dy, dx = touched((2, 21_000_000), FLOAT16, steps=(-1, 1)), touched((2, 21_000_001), FLOAT16)

    def call():
        convgrad.slice_grad(dy, dx.shape, np.s_[:, 1:], out=dx, accumulate=True)

    return call, 0


def prelu(mode, shape, alpha_shape):
    x, dx = touched(shape, BFLOAT16), touched(shape, BFLOAT16)
    alpha, dalpha = touched(alpha_shape, BFLOAT16), touched(alpha_shape, BFLOAT16)

    def call():
        convgrad.prelu(x, alpha, mode=mode, out=dx)
        convgrad.prelu_grad(x, alpha, x, mode=mode, out=(dx, dalpha))

    return call, 0


def one_copy():
    image = touched((21_000_000,))

    def call():
        image.copy()

    return call, 0


CASES = {
    "many images": lambda: convolution(Layer((700, 32, 32, 32), (32, 32, 3, 3), padding=1)),
    "one 16-bit volume": lambda: convolution(Layer((1, 4, 220, 220, 220), (4, 4, 2, 1, 2)), BFLOAT16, LAST),
    "one long row": lambda: convolution(Layer((1, 2, 11_000_000), (2, 2, 3))),
    "one long depthwise row": lambda: convolution(Layer((1, 2, 21_000_000), (2, 1, 3)), FLOAT16),
    "depthwise, channels last": lambda: convolution(Layer((1, 32, 2, 330_000), (32, 1, 2, 3)), order=LAST),
    "narrow groups, reversed": lambda: convolution(Layer((1, 32, 820, 820), (32, 2, 1, 2)), steps=(-1, 1)),
    "large kernel": lambda: convolution(Layer((1, 1, 48, 48, 48), (1, 1, 21, 21, 21))),
    "large filter": lambda: convolution(Layer((4, 768, 8, 8), (768, 768, 3, 3), padding=1)),
    "huge patches": lambda: convolution(Layer((1, 1, 700, 1400), (1, 1, 700, 700), stride=700)),
    "huge dilation": lambda: convolution(Layer((1, 32, 8, 8), (32, 32, 3, 3), padding="same", dilation=10**6)),
    "huge depthwise dilation": lambda: convolution(Layer((1, 32, 8, 8), (32, 1, 3, 3), padding="same", dilation=10**8)),
    "huge stride and padding": lambda: convolution(Layer((1, 32, 8, 8), (32, 32, 3, 3), 10**8, 10**9)),
    "huge depthwise stride": lambda: convolution(Layer((1, 32, 8, 8), (32, 1, 3, 3), 10**8, 10**9), order=LAST),
    "huge stride, few channels": lambda: convolution(Layer((1, 2, 8, 8), (2, 2, 3, 3), 10**8, 10**9, 10**8)),
    "dilated tiles": lambda: convolution(Layer((1, 1024, 32, 32, 32), (16, 1024, 3, 3, 3), padding=8, dilation=8)),
    "unit in training": lambda: fused_unit("train", BFLOAT16, LAST),
    "unit in inference": lambda: fused_unit("infer", FLOAT16, FIRST),
    "batch norm": lambda: normalize((5, 8, 1024, 1024), 0, BFLOAT16, LAST),
    "group norm of many images": lambda: normalize((50_000, 512), 2, FLOAT32, FIRST),
    "columns": columns,
    "large dilated patches": dilated_patches,
    "slices": slices,
    "prelu by channel": lambda: prelu("channel", (2, 3, 7_000_000), (3,)),
    "prelu by element": lambda: prelu("element", (2, 21_000_000), (21_000_000,)),
}


def _status_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[1])


def bytes_over_the_bound(build):
    """Needs a fresh process. The call may return the size of the saved state that it made, which is not counted."""
    call, filter_bytes = build()
    before = _status_bytes("VmRSS")
    with convgrad.threads(THREADS):
        saved_bytes = call() or 0
    return _status_bytes("VmHWM") - before - saved_bytes - (64 * MIB + THREADS * 4 * MIB + 16 * filter_bytes)
