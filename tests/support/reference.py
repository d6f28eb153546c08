"""Every operation in plain float64 NumPy, on channels-first arrays. Nothing here imports convgrad."""

import math
from itertools import product
from types import SimpleNamespace

import numpy as np


def per_axis(value, rank):
    return (value,) * rank if isinstance(value, int) else tuple(value)


def per_channel(values, ndim):
    return np.reshape(values, (-1,) + (1,) * (ndim - 2))


def sum_per_channel(array):
    return array.sum(axis=(0, *range(2, array.ndim)))


def float64(array):
    return np.asarray(array).astype(np.float64, order="C", copy=False)


class Window:
    """A kernel sliding over an input of spatial `size`."""

    def __init__(self, size, kernel, stride=1, padding=0, dilation=1, padding_mode="zeros"):
        rank = len(size)
        self.size, self.kernel = tuple(size), tuple(kernel)
        self.stride, self.dilation = per_axis(stride, rank), per_axis(dilation, rank)
        spans = [(k - 1) * d + 1 for k, d in zip(kernel, self.dilation, strict=True)]
        axes = list(zip(size, spans, self.stride, strict=True))
        if padding == "same":
            totals = [max(0, (-(-n // s) - 1) * s + span - n) for n, span, s in axes]
            padding = [(total // 2, total - total // 2) for total in totals]
        self.padding = tuple(per_axis(pair, 2) for pair in per_axis(0 if padding == "valid" else padding, rank))
        self.output = tuple((n + sum(p) - span) // s + 1 for (n, span, s), p in zip(axes, self.padding, strict=True))

        self.padding_mode = padding_mode

    def _axis_taps(self, axis):
        stride = self.stride[axis]
        for tap in range(self.kernel[axis]):
            shift = tap * self.dilation[axis] - self.padding[axis][0]
            first = max(0, -(shift // stride))
            last = min(self.output[axis] - 1, (self.size[axis] - 1 - shift) // stride)
            if first <= last:
                yield tap, slice(first, last + 1), slice(first * stride + shift, last * stride + shift + 1, stride)

    def taps(self):
        """Three indices for each tap: the tap, the outputs for which it is not in the padding, and their inputs."""
        for axes in product(*map(self._axis_taps, range(len(self.size)))):
            yield tuple((..., *index) for index in zip(*axes, strict=True))


def _grouped(image, groups):
    """[N, C, *size] as [N, groups, C / groups, pixels]."""
    return image.reshape(len(image), groups, image.shape[1] // groups, np.prod(image.shape[2:]))


def _padded(size, kernel, geometry):
    """For each axis the cells that numpy.pad repeats, and the geometry over an image of those."""
    window = Window(size, kernel, **geometry)
    cells = [np.pad(np.arange(n), pair, window.padding_mode) for n, pair in zip(size, window.padding, strict=True)]
    return (..., *np.ix_(*cells)), tuple(map(len, cells)), geometry | {"padding": 0, "padding_mode": "zeros"}


def _has_border(geometry):
    return geometry.get("padding_mode", "zeros") != "zeros"


def _folded(padded, shape, cells):
    image = np.zeros(shape)
    np.add.at(image, cells, padded)
    return image


def conv(x, w, bias=None, *, groups=1, **geometry):
    if _has_border(geometry):
        cells, _, geometry = _padded(np.shape(x)[2:], np.shape(w)[2:], geometry)
        x = x[cells]
    x, w = float64(x), float64(w)
    window = Window(x.shape[2:], w.shape[2:], **geometry)
    y = np.zeros((len(x), len(w), *window.output))
    for tap, outputs, inputs in window.taps():
        matrices = w[tap].copy().reshape(groups, -1, w.shape[1])
        y[outputs] += (matrices @ _grouped(x[inputs], groups)).reshape(y[outputs].shape)
    return y if bias is None else y + per_channel(float64(bias), y.ndim)


def conv_dx(x_shape, w, dy, *, groups=1, **geometry):
    if _has_border(geometry):
        cells, size, plain = _padded(x_shape[2:], w.shape[2:], geometry)
        return _folded(conv_dx((*x_shape[:2], *size), w, dy, groups=groups, **plain), x_shape, cells)
    w, dy = float64(w), float64(dy)
    dx = np.zeros(x_shape)
    for tap, outputs, inputs in Window(x_shape[2:], w.shape[2:], **geometry).taps():
        matrices = w[tap].copy().reshape(groups, -1, w.shape[1]).mT
        dx[inputs] += (matrices @ _grouped(dy[outputs], groups)).reshape(dx[inputs].shape)
    return dx


def conv_dw(x, w_shape, dy, *, groups=1, **geometry):
    if _has_border(geometry):
        cells, _, geometry = _padded(x.shape[2:], w_shape[2:], geometry)
        x = x[cells]
    x, dy = float64(x), float64(dy)
    dw = np.zeros(w_shape)
    for tap, outputs, inputs in Window(x.shape[2:], w_shape[2:], **geometry).taps():
        dw[tap] = (_grouped(dy[outputs], groups) @ _grouped(x[inputs], groups).mT).sum(axis=0).reshape(w_shape[:2])
    return dw


def vol2col(vol, kernel, **geometry):
    """Keeps the type, as the product does. Any axes before the last len(kernel) are carried along."""
    rank = len(kernel)
    if _has_border(geometry):
        cells, _, geometry = _padded(vol.shape[-rank:], kernel, geometry)
        vol = vol[cells]
    window = Window(vol.shape[-rank:], kernel, **geometry)
    col = np.zeros((*vol.shape[:-rank], *kernel, *window.output), vol.dtype)
    for tap, outputs, inputs in window.taps():
        col[(*tap, *outputs[1:])] = vol[inputs]
    return col


def col2vol(col, size, **geometry):
    col, rank = float64(col), len(size)
    vol = np.zeros((*col.shape[: -2 * rank], *size))
    if _has_border(geometry):
        cells, padded, plain = _padded(size, col.shape[-2 * rank : -rank], geometry)
        return _folded(col2vol(col, padded, **plain), vol.shape, cells)
    for tap, outputs, inputs in Window(size, col.shape[-2 * rank : -rank], **geometry).taps():
        vol[inputs] += col[(*tap, *outputs[1:])]
    return vol


def slice_grad(dy, shape, index):
    dx = np.zeros(shape, dy.dtype)
    dx[index] = dy
    return dx


def prelu(x, alpha):
    """`alpha` broadcasts against `x`."""
    x = float64(x)
    return np.where(x > 0, x, float64(alpha) * x)


def prelu_grad(x, alpha, dy):
    x, alpha, dy = float64(x), float64(alpha), float64(dy)
    shape = (1,) * (x.ndim - alpha.ndim) + alpha.shape
    shared = tuple(axis for axis, extent in enumerate(shape) if extent == 1)
    return np.where(x > 0, dy, alpha * dy), np.where(x > 0, 0, x * dy).sum(axis=shared).reshape(alpha.shape)


def batch_norm(c, scale, bias, mean, var, *, train, momentum=0.9, eps=1e-5):
    scale, bias, mean, var = map(float64, (scale, bias, mean, var))
    norm = SimpleNamespace(train=train, count=c.size // c.shape[1], running_mean=mean, running_var=var)
    if train:
        mean = sum_per_channel(c) / norm.count
        var = sum_per_channel((c - per_channel(mean, c.ndim)) ** 2) / norm.count
        norm.running_mean = momentum * norm.running_mean + (1 - momentum) * mean
        norm.running_var = momentum * norm.running_var + (1 - momentum) * var * norm.count / (norm.count - 1)
    norm.conv, norm.mean, norm.invstd = c, mean, (var + eps) ** -0.5
    norm.gain = per_channel(scale * norm.invstd, c.ndim)
    norm.unit = (c - per_channel(mean, c.ndim)) * per_channel(norm.invstd, c.ndim)
    norm.y = norm.unit * per_channel(scale, c.ndim) + per_channel(bias, c.ndim)
    return norm


def batch_norm_grad(norm, dy):
    """The gradients of the input, the scale and the bias; `norm` is what batch_norm returned."""
    dscale, dbias = sum_per_channel(dy * norm.unit), sum_per_channel(dy)
    if norm.train:
        dy = dy - (per_channel(dbias, dy.ndim) + norm.unit * per_channel(dscale, dy.ndim)) / norm.count
    return norm.gain * dy, dscale, dbias


def group_norm(x, scale, bias, groups, *, eps=1e-5):
    """With the attributes of batch_norm's result that a group norm has."""
    grouped = float64(x).reshape(len(x), groups, -1)
    mean, invstd = grouped.mean(axis=2), (grouped.var(axis=2) + eps) ** -0.5
    unit = ((grouped - mean[..., None]) * invstd[..., None]).reshape(x.shape)
    scale = per_channel(float64(scale), x.ndim)
    y = unit * scale + per_channel(float64(bias), x.ndim)
    return SimpleNamespace(mean=mean, invstd=invstd, unit=unit, scale=scale, y=y)


def group_norm_grad(norm, dy):
    scaled, unit = (a.reshape(*norm.mean.shape, -1) for a in (dy * norm.scale, norm.unit))
    centred = scaled - scaled.mean(axis=2, keepdims=True) - unit * (scaled * unit).mean(axis=2, keepdims=True)
    return (centred * norm.invstd[..., None]).reshape(dy.shape), sum_per_channel(dy * norm.unit), sum_per_channel(dy)


MASKED = ("relu", "relu6", "leaky_relu")
CURVES = ("silu", "hardswish", "gelu")
ACTIVATIONS = (None, *MASKED, *CURVES)


def _share_and_density(t, act):
    """A curve is t * share, and the density is the share's derivative."""
    if act == "silu":
        return np.exp(-np.logaddexp(0, -t)), np.exp(-np.logaddexp(0, -t) - np.logaddexp(0, t))
    if act == "gelu":
        return np.vectorize(math.erfc, [float])(-t / 2**0.5) / 2, np.exp(-t * t / 2) / (2 * math.pi) ** 0.5
    return np.clip(t + 3, 0, 6) / 6, (abs(t) < 3) / 6


def activate(t, act, slope=0.01):
    if act in CURVES:
        return t * _share_and_density(t, act)[0]
    if act == "leaky_relu":
        return np.where(t > 0, t, slope * t)
    return t if act is None else np.clip(t, 0, 6 if act == "relu6" else None)


def passes(y, act):
    """The mask that goes with this output."""
    return (y > 0) & (y < 6) if act == "relu6" else y > 0


def derivative(t, y, act, slope=0.01):
    """A ReLU's goes by the side of its kinks that the output `y` is on."""
    if act in CURVES:
        share, density = _share_and_density(t, act)
        return share + t * density
    return np.ones(t.shape) if act is None else np.where(passes(y, act), 1, slope if act == "leaky_relu" else 0)
