"""Plans for ``aten::_convolution``, which every convolution reaches, and for ``aten::convolution_backward``."""

from typing import Any

from torch import Tensor

from convgrad.torch._autograd import Gradients
from convgrad.torch._ops.conv import call_for
from convgrad.torch._planning.cache import Left, Run, expect_floats, maker
from convgrad.torch._planning.convolution import read_layer
from convgrad.torch._planning.thresholds import expect_conv_gain

_GEOMETRY = 6  # stride, padding, dilation, transposed, output padding, groups


def plan_convolution(algorithm: str, x: Tensor, w: Tensor, bias: Tensor | None, *rest: Any) -> Run:
    layer, transposed = read_layer(x, w, bias, *rest[:_GEOMETRY], algorithm), rest[3]  # type: ignore[call-arg]
    expect_conv_gain(layer)
    call = call_for("conv_transpose" if transposed else "conv", layer.options)
    new_result = maker(layer.x if transposed else layer.y, layer.dtype, layer.options.channels_last)

    def run(x: Tensor, w: Tensor, bias: Tensor | None, *_rest: object) -> Tensor | None:
        call(x, w, bias, result := new_result())
        return result

    return run


def plan_convolution_backward(algorithm: str, dy: Tensor, x: Tensor, w: Tensor, _bias_size: object, *rest: Any) -> Run:
    layer = read_layer(x, w, None, *rest[:_GEOMETRY], algorithm, backward=True)  # type: ignore[call-arg, misc]
    transposed, wanted = rest[3], rest[_GEOMETRY]
    expect_floats(x, dy)
    if tuple(dy.shape) != tuple(layer.x if transposed else layer.y):
        raise Left("the gradient has not the output's shape")
    expect_conv_gain(layer)
    last, summed = layer.options.channels_last, (0, *range(2, dy.ndim))
    new_dx, new_dw = maker(x.shape, x.dtype, last, wanted[0]), maker(w.shape, x.dtype, last, wanted[1])
    new_dbias = maker(dy.shape[1:2], x.dtype, wanted=wanted[2])
    conv, conv_grad = call_for("conv", layer.options), call_for("conv_grad", layer.options)

    def run(dy: Tensor, x: Tensor, w: Tensor, *_rest: object) -> Gradients:
        dbias, dw, dx = new_dbias(), new_dw(), new_dx()
        conv_grad(x, w, dy, dx, dw, dbias)
        return dx, dw, dbias

    def run_transposed(dy: Tensor, x: Tensor, w: Tensor, *_rest: object) -> Gradients:
        if (dx := new_dx()) is not None:
            conv(dy, w, None, dx)
        conv_grad(dy, w, x, None, dw := new_dw(), None)
        return dx, dw, dy.sum(summed) if wanted[2] else None

    return run_transposed if transposed else run
