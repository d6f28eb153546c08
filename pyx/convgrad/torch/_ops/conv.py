"""Convolution, its adjoint and its gradients as three operators, whose derivatives are each other.

Operators take images as ``[N, C, *size]``. `padding` is flat ``(before, after)`` pairs, and `channels_last` is the
memory order of the image that comes out.
"""

import functools
import math
from collections.abc import Sequence
from numbers import Integral
from typing import Any, NamedTuple

import torch
from torch import Tensor

import convgrad
from convgrad._adapter.switch import expect_algorithm
from convgrad._borders import read_padding_mode
from convgrad.torch import _bridge
from convgrad.torch._autograd import Gradients, asked_for, gradient_arguments
from convgrad.torch._ops.operator import Operator
from convgrad.torch._tensors import (
    FLOAT_TYPES,
    expect_tensors,
    in_common_type,
    is_channels_last,
    lend,
    new_image,
    sum_type,
    where_torch_runs,
)

Ints = Sequence[int]


class Options(NamedTuple):
    """The last arguments of each operator."""

    stride: Ints
    padding: Ints
    dilation: Ints
    groups: int
    algorithm: str
    channels_last: bool
    padding_mode: str = "zeros"  # the fused unit has none

    def keywords(self) -> dict[str, Any]:
        before = self.padding[::2]
        return {  # tuples of one int per axis are the quickest to read
            "stride": tuple(self.stride),
            "padding": tuple(before if before == self.padding[1::2] else self.padding),
            "padding_mode": self.padding_mode,
            "dilation": tuple(self.dilation),
            "groups": self.groups,
            "algorithm": self.algorithm,
        }


def is_lopsided(options: Options) -> bool:
    """As under "same" with an even kernel. PyTorch then pads a copy, and lets the input change before the gradient."""
    return options.padding[::2] != options.padding[1::2]


OPTIONS = "SymInt[] stride, SymInt[] padding, SymInt[] dilation, SymInt groups, str algorithm, bool channels_last"
_ALL_OPTIONS = f'{OPTIONS}, str padding_mode="zeros"'
_NO_OPTION_GRADIENTS = (None,) * len(Options._fields)


def conv(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    stride: Any = 1,
    padding: Any = 0,
    padding_mode: str = "zeros",
    dilation: Any = 1,
    groups: int = 1,
    layout: str = "channels_first",
    algorithm: str = "auto",
) -> Tensor:
    """Convolve a batch of images: `convgrad.conv` with autograd, to any order."""
    image, w, axis = _read_operands("x", x, w, bias, layout)
    window = convgrad.Window(w.shape[2:], stride=stride, padding=padding, dilation=dilation)
    options = _read_options(window, image.shape[2:], groups, algorithm, is_channels_last(image), padding_mode)
    return _to_layout(conv_operator(image, w, bias, *options), axis)


def conv_transpose(
    y: Tensor,
    w: Tensor,
    size: Any = None,
    *,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    padding_mode: str = "zeros",
    dilation: Any = 1,
    groups: int = 1,
    layout: str = "channels_first",
    algorithm: str = "auto",
) -> Tensor:
    """Apply the adjoint of `conv`: `convgrad.conv_transpose` with autograd, to any order."""
    image, w, axis = _read_operands("y", y, w, bias, layout)
    window = convgrad.Window(w.shape[2:], stride=stride, padding=padding, dilation=dilation)
    size = window.input_size(image.shape[2:], size)
    options = _read_options(window, size, groups, algorithm, is_channels_last(image), padding_mode)
    return _to_layout(transpose_operator(image, w, bias, size, *options), axis)


def _read_options(window: convgrad.Window, size: Ints, groups: int, algorithm: str, last: bool, mode: str) -> Options:
    if isinstance(groups, bool) or not isinstance(groups, (int, Integral, torch.SymInt)):
        raise TypeError(f"groups is {groups!r}; expected an int")
    expect_algorithm(algorithm)
    if groups < 1:
        raise ValueError(f"groups is {groups}; expected at least 1")
    return Options(
        window.stride,
        flat_padding(window, size),
        window.dilation,
        int(groups),
        algorithm,
        last,
        read_padding_mode(mode),
    )


def flat_padding(window: convgrad.Window, size: Ints) -> list[int]:
    return [cells for pair in window.padding(size) for cells in pair]


def _read_operands(name: str, image: Tensor, w: Tensor, bias: Tensor | None, layout: str) -> tuple[Tensor, Tensor, int]:
    expect_tensors(**{name: image}, w=w, **({} if bias is None else {"bias": bias}))
    if not 3 <= image.ndim <= 5 or w.ndim != image.ndim:
        raise ValueError(
            f"{name} has shape {tuple(image.shape)} and w {tuple(w.shape)}; expected a batch, a channel and 1 to 3 "
            "spatial axes, and [C_out, C_in / groups, *kernel] with as many"
        )
    axis = convgrad.channel_axis(layout)
    image, w = in_common_type(image, w)
    return image if axis == 1 else image.movedim(axis, 1), w, axis


def _to_layout(image: Tensor, axis: int) -> Tensor:
    return image if axis == 1 else image.movedim(1, axis)


def _output_shape(x: Ints, w: Ints, stride: Ints, padding: Ints, dilation: Ints) -> Ints:
    return x[0], w[0], *convgrad.Window(w[2:], stride=stride, padding=padding, dilation=dilation).output_size(x[2:])


_known_output_shape = functools.lru_cache(maxsize=1024)(_output_shape)  # not for symbolic shapes, which have no hash


def new_output(x: Tensor, w: Tensor, _bias: Tensor | None, *rest: Any) -> Tensor:
    return new_image(x, _output_shape(x.shape, w.shape, *rest[:3]), Options(*rest).channels_last)


def new_real_output(x: Tensor, w: Tensor, options: Options) -> Tensor:
    """`new_output`, quicker, for a kernel."""
    geometry = tuple(options.stride), tuple(options.padding), tuple(options.dilation)
    return new_image(x, _known_output_shape(x.shape, w.shape, *geometry), options.channels_last)


def call_for(name: str, options: Options, **others: Any) -> _bridge.Call:
    stride, padding, dilation, groups, algorithm, _, mode = options
    return _bridge.Call(
        name,
        stride=stride,
        padding=padding,
        dilation=dilation,
        groups=groups,
        algorithm=algorithm,
        padding_mode=mode,
        **others,
    )


def _suit_bridge(image: Tensor, bias: Tensor | None = None) -> bool:
    """Otherwise the facade serves: it has the GPU, and converts a bias."""
    return bool(image.is_cpu and (bias is None or bias.dtype in FLOAT_TYPES))


def _run_conv(x: Tensor, w: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
    options = Options(*rest)
    y = new_real_output(x, w, options)
    if _suit_bridge(x, bias):
        call_for("conv", options)(x, w, bias, y)
        return y
    with where_torch_runs(x):
        convgrad.conv(lend(x), lend(w), lend(bias), out=lend(y), **options.keywords())
    return y


def _new_input(y: Tensor, w: Tensor, _bias: Tensor | None, size: Ints, *rest: Any) -> Tensor:
    options = Options(*rest)
    return new_image(y, (y.shape[0], w.shape[1] * options.groups, *size), options.channels_last)


def _run_transpose(y: Tensor, w: Tensor, bias: Tensor | None, size: Ints, *rest: Any) -> Tensor:
    x = _new_input(y, w, bias, size, *rest)
    if _suit_bridge(y, bias):
        call_for("conv_transpose", Options(*rest))(y, w, bias, x)
        return x
    with where_torch_runs(y):
        convgrad.conv_transpose(lend(y), lend(w), bias=lend(bias), out=lend(x), **Options(*rest).keywords())
    return x


def _new_gradients(x: Tensor, w: Tensor, dy: Tensor, wanted: Sequence[bool], *rest: Any) -> Gradients:
    dbias = dy.new_empty(w.shape[0], dtype=sum_type(dy)) if wanted[2] else None  # small ones first: see `maker`
    dw = torch.empty_like(w) if wanted[1] else None
    return new_image(dy, x.shape, Options(*rest).channels_last) if wanted[0] else None, dw, dbias


def _run_grad(x: Tensor, w: Tensor, dy: Tensor, wanted: Sequence[bool], *rest: Any) -> Gradients:
    gradients = _new_gradients(x, w, dy, wanted, *rest)
    if _suit_bridge(dy):
        call_for("conv_grad", Options(*rest))(x, w, dy, *gradients)
        return gradients
    results = gradient_arguments(("x", "w", "bias"), gradients)
    with where_torch_runs(dy):
        convgrad.conv_grad(lend(x), lend(w), lend(dy), **results, **Options(*rest).keywords())
    return gradients


def _keep_two(ctx: Any, inputs: Sequence[Any], output: object) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.options = inputs[-len(Options._fields) :]


def _conv_backward(ctx: Any, dy: Tensor) -> Gradients:
    return *grad_operator(*ctx.saved_tensors, dy, asked_for(ctx, 3), *ctx.options), *_NO_OPTION_GRADIENTS


def _transpose_backward(ctx: Any, dx: Tensor) -> Gradients:
    y, w = ctx.saved_tensors
    wants_y, wants_w, wants_bias = asked_for(ctx, 3)
    dy = conv_operator(dx, w, None, *ctx.options) if wants_y else None
    dw = grad_operator(dx, w, y, (False, True, False), *ctx.options)[1] if wants_w else None
    dbias = dx.sum((0, *range(2, dx.ndim)), dtype=sum_type(dx)) if wants_bias else None
    return dy, dw, dbias, None, *_NO_OPTION_GRADIENTS


def _keep_three(ctx: Any, inputs: Sequence[Any], output: object) -> None:
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs[:3])
    ctx.options = inputs[-len(Options._fields) :]


def _grad_backward(ctx: Any, ddx: Tensor | None, ddw: Tensor | None, ddbias: Tensor | None) -> Gradients:
    """The loss is ``<dy, conv(ddx, w) + conv(x, ddw) + ddbias>``, which is linear in each of x, w and dy."""
    x, w, dy = ctx.saved_tensors
    wants_x, wants_w, wants_dy = asked_for(ctx, 3)
    wanted = (wants_x and ddw is not None, wants_w and ddx is not None, False)
    dx = dw = None
    if any(wanted):
        factors = x if ddx is None else ddx, w if ddw is None else ddw
        dx, dw, _ = grad_operator(*factors, dy, wanted, *ctx.options)
    terms = []
    if wants_dy and ddx is not None:
        terms.append(conv_operator(ddx, w, None, *ctx.options))
    if wants_dy and ddw is not None:
        terms.append(conv_operator(x, ddw, None, *ctx.options))
    if wants_dy and ddbias is not None:
        terms.append(ddbias.reshape(-1, *[1] * (dy.ndim - 2)).expand_as(dy))
    return dx, dw, sum(terms[1:], terms[0]) if terms else None, None, *_NO_OPTION_GRADIENTS


def count_flops(w: Ints, y: Ints) -> int:
    return 2 * y[0] * math.prod(y[2:]) * math.prod(w)


def count_gradient_flops(w: Ints, y: Ints, wanted: Sequence[bool], groups: int) -> int:
    """PyTorch counts a filter's gradient as if the layer had no groups."""
    return count_flops(w, y) * (wanted[0] + wanted[1] * groups)


conv_operator = Operator(
    f"conv(Tensor x, Tensor w, Tensor? bias, {_ALL_OPTIONS}) -> Tensor",
    _run_conv,
    new_output,
    _keep_two,
    _conv_backward,
    lambda _x, w, *_rest, out_shape: count_flops(w, out_shape),
)
transpose_operator = Operator(
    f"conv_transpose(Tensor y, Tensor w, Tensor? bias, SymInt[] size, {_ALL_OPTIONS}) -> Tensor",
    _run_transpose,
    _new_input,
    _keep_two,
    _transpose_backward,
    lambda y, w, *_rest, out_shape: count_flops(w, y),
)
grad_operator = Operator(
    f"conv_grad(Tensor x, Tensor w, Tensor dy, bool[3] wanted, {_ALL_OPTIONS}) -> (Tensor, Tensor, Tensor)",
    _run_grad,
    _new_gradients,
    _keep_three,
    _grad_backward,
    lambda _x, w, dy, wanted, *rest, out_shape: count_gradient_flops(w, dy, wanted, Options(*rest).groups),
)
