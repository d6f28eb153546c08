"""Convolution, its adjoint and its gradients: three operators, whose derivatives are each other.

Images are ``[N, C, *size]``. A convolution goes from `x` to `y`, and so its adjoint from `y` to `x`. On the CPU either
can also add an image `z` to its result, and apply an activation.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

import convgrad
from convgrad.torch import _bridge
from convgrad.torch._ops.activations import TORCH_ACTIVATIONS
from convgrad.torch._ops.operator import Derivative, Kernel, Operator
from convgrad.torch._ops.schema import Names
from convgrad.torch._tensors import (
    FLOAT_TYPES,
    Ints,
    lend,
    lend_gradients,
    new_image,
    new_tensor,
    sum_type,
    where_torch_runs,
)


class ConvOptions(NamedTuple):
    stride: Ints
    padding: Ints  # before and after the first axis, then the same for each other
    dilation: Ints
    groups: int
    algorithm: str
    # The memory orders of the images that come out: x or its gradient, and y or its gradient.
    x_channels_last: bool
    y_channels_last: bool
    padding_mode: str = "zeros"
    act: str | None = None  # of these, only a ReLU with a slope of 0 or more has a derivative
    slope: float = 0.0
    label: str = ""  # what a report shows after the operator's name

    def without_activation(self) -> "ConvOptions":
        return self._replace(act=None) if self.act else self

    def geometry(self) -> dict[str, Any]:
        """As keywords of convgrad's functions."""
        before = self.padding[::2]
        return {  # tuples of one int per axis are the quickest to read
            "stride": tuple(self.stride),
            "padding": tuple(self.padding if has_uneven_padding(self) else before),
            "dilation": tuple(self.dilation),
            "groups": self.groups,
        }

    def keywords(self) -> dict[str, Any]:
        return self.geometry() | {"padding_mode": self.padding_mode, "algorithm": self.algorithm}


def has_uneven_padding(options: ConvOptions) -> bool:
    """As under "same" with an even kernel. PyTorch then pads a copy, and lets the input change before the gradient."""
    return options.padding[::2] != options.padding[1::2]


def per_axis(option: int | Ints, axes: int) -> tuple[int, ...]:
    """PyTorch takes one number for every axis."""
    lengths = tuple(option) if isinstance(option, (tuple, list)) else (option,)
    return lengths * axes if len(lengths) == 1 else lengths


def on_both_sides(padding: Ints) -> tuple[int, ...]:
    """PyTorch's one number for each axis, as `ConvOptions.padding`."""
    return tuple([cells for cells in padding for _side in (0, 1)])


def flat_padding(window: convgrad.Window, size: Ints) -> tuple[int, ...]:
    return tuple([cells for pair in window.padding(size) for cells in pair])


def new_output(x: Tensor, w: Tensor, options: ConvOptions) -> Tensor:
    window = convgrad.Window(w.shape[2:], stride=options.stride, padding=options.padding, dilation=options.dilation)
    return new_image(x, (x.shape[0], w.shape[0], *window.output_size(x.shape[2:])), options.y_channels_last)


def count_flops(w: Ints, y: Ints) -> int:
    return 2 * y[0] * math.prod(y[2:]) * math.prod(w)


def count_gradient_flops(w: Ints, y: Ints, options: ConvOptions, *, wants_x: bool, wants_w: bool) -> int:
    """PyTorch counts a filter's gradient as if the layer had no groups."""
    return count_flops(w, y) * (wants_x + wants_w * options.groups)


def _suits_bridge(image: Tensor, bias: Tensor | None = None) -> bool:
    """Otherwise convgrad's Python function serves: it has the GPU, and converts a bias."""
    return bool(image.is_cpu and (bias is None or bias.dtype in FLOAT_TYPES))


def _gradient_before_activation(gradient: Tensor, result: Tensor | None, options: ConvOptions) -> Tensor:
    if options.act is None:
        return gradient
    from_result = TORCH_ACTIVATIONS[options.act].gradient_from_result
    assert from_result is not None
    return from_result(gradient, result, options.slope)


# ---- conv


class ConvInputs(NamedTuple):
    x: Tensor
    w: Tensor
    bias: Tensor | None = None
    z: Tensor | None = None
    alpha: Tensor | None = None  # the slopes of a "prelu", one per channel


class ConvResult(NamedTuple):
    y: Tensor


def _plan_conv(inputs: ConvInputs, options: ConvOptions) -> Kernel[ConvInputs, ConvResult]:
    if _suits_bridge(inputs.x, inputs.bias):
        return _bridge.Kernel("conv", ConvInputs, ConvResult, conv=options)
    keywords = options.keywords()

    def kernel(inputs: ConvInputs, result: ConvResult) -> None:
        with where_torch_runs(inputs.x):
            convgrad.conv(x=lend(inputs.x), w=lend(inputs.w), bias=lend(inputs.bias), out=lend(result.y), **keywords)

    return kernel


def _save_conv(ctx: Any, inputs: ConvInputs, result: ConvResult) -> None:
    ctx.save_for_backward(inputs.x, inputs.w, result.y if ctx.options.act else None)


def _conv_backward(ctx: Any, wanted: Names, gradient: ConvResult, added: Tensor | None = None) -> ConvInputs:
    x, w, y = ctx.saved_tensors
    dy, found = _gradient_before_activation(gradient.y, y, ctx.options), _NO_GRADIENTS
    if computed := [name for name in wanted if name != "z"]:
        options = ConvGradOptions(computed, ctx.options.without_activation())
        found = conv_grad(ConvGradInputs(x=x, w=w, dy=dy, added_to_dx=added), options)
    return ConvInputs(x=found.dx, w=found.dw, bias=found.dbias, z=dy if "z" in wanted else None)


conv = Operator(
    "conv",
    ConvInputs,
    ConvOptions,
    ConvResult,
    new_results=lambda inputs, options: ConvResult(new_output(inputs.x, inputs.w, options)),
    plan_kernel=_plan_conv,
    derivative=Derivative(_save_conv, _conv_backward),
    flops=lambda inputs, _options, result: count_flops(inputs.w, result.y),
    label=lambda options: options.label,
)


# ---- conv_transpose


class TransposeInputs(NamedTuple):
    y: Tensor
    w: Tensor
    bias: Tensor | None = None
    z: Tensor | None = None
    alpha: Tensor | None = None  # the slopes of a "prelu", one per channel


class TransposeOptions(NamedTuple):
    size: Ints  # the spatial size of x
    conv: ConvOptions


class TransposeResult(NamedTuple):
    x: Tensor


def _new_transposed(inputs: TransposeInputs, options: TransposeOptions) -> TransposeResult:
    shape = inputs.y.shape[0], inputs.w.shape[1] * options.conv.groups, *options.size
    return TransposeResult(new_image(inputs.y, shape, options.conv.x_channels_last))


def _plan_transpose(inputs: TransposeInputs, options: TransposeOptions) -> Kernel[TransposeInputs, TransposeResult]:
    if _suits_bridge(inputs.y, inputs.bias):
        return _bridge.Kernel("conv_transpose", TransposeInputs, TransposeResult, conv=options.conv)
    keywords = options.conv.keywords()

    def kernel(inputs: TransposeInputs, result: TransposeResult) -> None:
        with where_torch_runs(inputs.y):
            convgrad.conv_transpose(
                y=lend(inputs.y), w=lend(inputs.w), bias=lend(inputs.bias), out=lend(result.x), **keywords
            )

    return kernel


def _save_transpose(ctx: Any, inputs: TransposeInputs, result: TransposeResult) -> None:
    ctx.save_for_backward(inputs.y, inputs.w, result.x if ctx.options.conv.act else None)


def _transpose_backward(
    ctx: Any, wanted: Names, gradient: TransposeResult, added: Tensor | None = None
) -> TransposeInputs:
    (y, w, x), options = ctx.saved_tensors, ctx.options.conv.without_activation()
    dx = _gradient_before_activation(gradient.x, x, ctx.options.conv)
    return TransposeInputs(
        y=conv(ConvInputs(x=dx, w=w, z=added), options._replace(label="")).y if "y" in wanted else None,
        w=conv_grad(ConvGradInputs(x=dx, w=w, dy=y), ConvGradOptions(["w"], options)).dw if "w" in wanted else None,
        bias=dx.sum((0, *range(2, dx.ndim)), dtype=sum_type(dx)) if "bias" in wanted else None,
        z=dx if "z" in wanted else None,
    )


conv_transpose = Operator(
    "conv_transpose",
    TransposeInputs,
    TransposeOptions,
    TransposeResult,
    new_results=_new_transposed,
    plan_kernel=_plan_transpose,
    derivative=Derivative(_save_transpose, _transpose_backward),
    flops=lambda inputs, _options, _result: count_flops(inputs.w, inputs.y),
    label=lambda options: options.conv.label,
)


# ---- conv_grad


class ConvGradInputs(NamedTuple):
    x: Tensor
    w: Tensor
    dy: Tensor
    added_to_dx: Tensor | None = None


class ConvGradOptions(NamedTuple):
    wanted: Names  # of the fields of ConvInputs
    conv: ConvOptions


class ConvGradients(NamedTuple):
    dx: Tensor | None
    dw: Tensor | None
    dbias: Tensor | None


_NO_GRADIENTS = ConvGradients(dx=None, dw=None, dbias=None)


def _new_gradients(inputs: ConvGradInputs, options: ConvGradOptions) -> ConvGradients:
    dy, wanted = inputs.dy, options.wanted
    return ConvGradients(
        dx=new_image(dy, inputs.x.shape, options.conv.x_channels_last) if "x" in wanted else None,
        dw=torch.empty_like(inputs.w) if "w" in wanted else None,
        dbias=new_tensor(dy, inputs.w.shape[:1], sum_type(dy)) if "bias" in wanted else None,
    )


def _plan_grad(inputs: ConvGradInputs, options: ConvGradOptions) -> Kernel[ConvGradInputs, ConvGradients]:
    if _suits_bridge(inputs.dy):
        return _bridge.Kernel("conv_grad", ConvGradInputs, ConvGradients, conv=options.conv)
    keywords = options.conv.keywords()

    def kernel(inputs: ConvGradInputs, gradients: ConvGradients) -> None:
        results = lend_gradients({"x": gradients.dx, "w": gradients.dw, "bias": gradients.dbias})
        with where_torch_runs(inputs.dy):
            convgrad.conv_grad(x=lend(inputs.x), w=lend(inputs.w), dy=lend(inputs.dy), **results, **keywords)

    return kernel


def _save_grad(ctx: Any, inputs: ConvGradInputs, _gradients: ConvGradients) -> None:
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(inputs.x, inputs.w, inputs.dy)


def _grad_backward(ctx: Any, wanted: Names, gradients: ConvGradients) -> ConvGradInputs:
    """The loss is ``<dy, conv(ddx, w) + conv(x, ddw) + ddbias>``, which is linear in each of x, w and dy."""
    saved, options = ConvGradInputs(*ctx.saved_tensors), ctx.options.conv._replace(label="")
    ddx, ddw, ddbias = gradients.dx, gradients.dw, gradients.dbias
    found = _NO_GRADIENTS
    if nonzero := [name for name, factor in (("x", ddw), ("w", ddx)) if name in wanted and factor is not None]:
        factors = ConvGradInputs(x=saved.x if ddx is None else ddx, w=saved.w if ddw is None else ddw, dy=saved.dy)
        found = conv_grad(factors, ConvGradOptions(nonzero, options))
    terms = []
    if "dy" in wanted and ddx is not None:
        terms.append(conv(ConvInputs(x=ddx, w=saved.w), options).y)
    if "dy" in wanted and ddw is not None:
        terms.append(conv(ConvInputs(x=saved.x, w=ddw), options).y)
    if "dy" in wanted and ddbias is not None:
        terms.append(ddbias.reshape(-1, *[1] * (saved.dy.ndim - 2)).expand_as(saved.dy))
    dy = sum(terms[1:], terms[0]) if terms else None
    return ConvGradInputs(x=found.dx, w=found.dw, dy=dy, added_to_dx=ddx if "added_to_dx" in wanted else None)


conv_grad = Operator(
    "conv_grad",
    ConvGradInputs,
    ConvGradOptions,
    ConvGradients,
    new_results=_new_gradients,
    plan_kernel=_plan_grad,
    derivative=Derivative(_save_grad, _grad_backward),
    flops=lambda inputs, options, _gradients: count_gradient_flops(
        inputs.w, inputs.dy, options.conv, wants_x="x" in options.wanted, wants_w="w" in options.wanted
    ),
)
