"""Planners for ``aten::_convolution``, which every convolution reaches, and for ``aten::convolution_backward``."""

from typing import Any

from torch import Tensor

from convgrad._adapter.fallback import Unsupported
from convgrad.torch._enable.kernels import as_aten_kernel, wanted_by
from convgrad.torch._ops.conv import (
    ConvGradients,
    ConvGradInputs,
    ConvGradOptions,
    ConvInputs,
    ConvOptions,
    TransposeInputs,
    TransposeOptions,
    conv,
    conv_grad,
    conv_transpose,
)
from convgrad.torch._ops.operator import Plan
from convgrad.torch._ops.schema import Names
from convgrad.torch._planning.cache import Run
from convgrad.torch._planning.checks import expect_floats
from convgrad.torch._planning.convolution import AtenOptions, read_convolution
from convgrad.torch._planning.thresholds import expect_faster_conv
from convgrad.torch._tensors import new_image, new_tensor

_OPTION_COUNT = len(AtenOptions._fields)


def plan_convolution(algorithm: str, image: Tensor, w: Tensor, bias: Tensor | None, *rest: Any) -> Run:
    given = AtenOptions(*rest[:_OPTION_COUNT])  # after them come switches for cuDNN
    convolution = read_convolution(image, w, bias, given, algorithm)
    expect_faster_conv(convolution)
    if given.transposed:
        options = TransposeOptions(size=convolution.x_shape[2:], conv=convolution.options)
        transposed = Plan(conv_transpose, TransposeInputs(y=image, w=w, bias=bias), options)
        return as_aten_kernel(transposed, takes=["y", "w", "bias"], returns=["x"])
    plain = Plan(conv, ConvInputs(x=image, w=w, bias=bias), convolution.options)
    return as_aten_kernel(plain, takes=["x", "w", "bias"], returns=["y"])


def plan_convolution_backward(
    algorithm: str, gradient: Tensor, image: Tensor, w: Tensor, _bias_size: object, *rest: Any
) -> Run:
    *options, output_mask = rest
    given = AtenOptions(*options)
    convolution = read_convolution(image, w, None, given, algorithm, backward=True)
    expect_floats(image, gradient)
    if tuple(gradient.shape) != tuple(convolution.x_shape if given.transposed else convolution.y_shape):
        raise Unsupported("the gradient has not the output's shape")
    expect_faster_conv(convolution)
    wanted = wanted_by(output_mask, ["x", "w", "bias"])
    if given.transposed:
        return _plan_transposed_backward(gradient, image, w, wanted, convolution.options)
    plan = _plan_gradients(ConvGradInputs(x=image, w=w, dy=gradient), wanted, convolution.options)
    return as_aten_kernel(plan, takes=["dy", "x", "w"], returns=["dx", "dw", "dbias"])


def _plan_transposed_backward(dx: Tensor, y: Tensor, w: Tensor, wanted: Names, options: ConvOptions) -> Run:
    """`wanted` calls the input "x", which for a transposed convolution is `y`."""
    run_dy = Plan(conv, ConvInputs(x=dx, w=w), options).run if "x" in wanted else None
    run_dw = _plan_gradients(ConvGradInputs(x=dx, w=w, dy=y), ["w"], options).run if "w" in wanted else None
    all_but_channels = (0, *range(2, dx.ndim))

    def backward(dx: Tensor, y: Tensor, w: Tensor, *_options: object) -> tuple[Tensor | None, ...]:
        dy = run_dy(ConvInputs(x=dx, w=w)).y if run_dy else None
        dw = run_dw(ConvGradInputs(x=dx, w=w, dy=y)).dw if run_dw else None
        return dy, dw, dx.sum(all_but_channels) if "bias" in wanted else None

    return backward


def _plan_gradients(inputs: ConvGradInputs, wanted: Names, options: ConvOptions) -> Plan[ConvGradInputs, ConvGradients]:
    """PyTorch gives `dw` the images' memory order too, and `dbias` their type."""
    x = inputs.x
    like = ConvGradients(
        dx=new_image(x, x.shape, options.x_channels_last) if "x" in wanted else None,
        dw=new_image(x, inputs.w.shape, options.x_channels_last) if "w" in wanted else None,
        dbias=new_tensor(x, inputs.dy.shape[1:2]) if "bias" in wanted else None,
    )
    return Plan(conv_grad, inputs, ConvGradOptions(wanted, options), like=like)
