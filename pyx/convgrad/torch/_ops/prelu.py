"""PReLU and its gradients as operators. On both devices they call convgrad's Python functions, which read `alpha`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

import convgrad
from convgrad.torch._ops.operator import Derivative, Kernel, Operator
from convgrad.torch._ops.schema import Names
from convgrad.torch._tensors import Ints, lend, lend_gradients, new_tensor, sum_type, where_torch_runs


class PreluInputs(NamedTuple):
    x: Tensor
    alpha: Tensor


class PreluOptions(NamedTuple):
    mode: str | None = None
    layout: str = "channels_first"


class PreluResult(NamedTuple):
    y: Tensor


class PreluGradInputs(NamedTuple):
    x: Tensor
    alpha: Tensor
    dy: Tensor


class PreluGradOptions(NamedTuple):
    wanted: Names  # of the fields of PreluInputs
    prelu: PreluOptions


class PreluGradients(NamedTuple):
    dx: Tensor | None
    dalpha: Tensor | None


def _plan_prelu(_inputs: PreluInputs, options: PreluOptions) -> Kernel[PreluInputs, PreluResult]:
    keywords = options._asdict()

    def kernel(inputs: PreluInputs, result: PreluResult) -> None:
        with where_torch_runs(inputs.x):
            convgrad.prelu(x=lend(inputs.x), alpha=lend(inputs.alpha), out=lend(result.y), **keywords)

    return kernel


def _new_gradients(inputs: PreluGradInputs, options: PreluGradOptions) -> PreluGradients:
    x = inputs.x
    return PreluGradients(
        dx=torch.empty_like(x) if "x" in options.wanted else None,
        dalpha=new_tensor(x, inputs.alpha.shape, sum_type(x)) if "alpha" in options.wanted else None,
    )


def _plan_grad(_inputs: PreluGradInputs, options: PreluGradOptions) -> Kernel[PreluGradInputs, PreluGradients]:
    keywords = options.prelu._asdict()

    def kernel(inputs: PreluGradInputs, gradients: PreluGradients) -> None:
        results = lend_gradients({"x": gradients.dx, "alpha": gradients.dalpha})
        with where_torch_runs(inputs.x):
            convgrad.prelu_grad(x=lend(inputs.x), alpha=lend(inputs.alpha), dy=lend(inputs.dy), **results, **keywords)

    return kernel


def _save_inputs(ctx: Any, inputs: PreluInputs | PreluGradInputs, _results: object) -> None:
    ctx.save_for_backward(*inputs)


def _prelu_backward(ctx: Any, wanted: Names, gradient: PreluResult) -> PreluInputs:
    x, alpha = ctx.saved_tensors
    found = prelu_grad(PreluGradInputs(x=x, alpha=alpha, dy=gradient.y), PreluGradOptions(wanted, ctx.options))
    return PreluInputs(x=found.dx, alpha=found.dalpha)


def _grad_backward(ctx: Any, _wanted: Names, gradients: PreluGradients) -> PreluGradInputs:
    """The loss is ``dy * ddx`` where ``x > 0``, and ``dy * (alpha * ddx + x * ddalpha)`` elsewhere."""
    saved = PreluGradInputs(*ctx.saved_tensors)
    x, alpha, dy = saved.x, saved.alpha, saved.dy
    ddx = torch.zeros_like(x) if gradients.dx is None else gradients.dx
    ddalpha = torch.zeros_like(alpha) if gradients.dalpha is None else gradients.dalpha
    shape = _broadcast_shape(x, alpha, ctx.options.prelu)
    slopes, ddalpha, positive = alpha.reshape(shape), ddalpha.reshape(shape), x > 0
    return PreluGradInputs(
        x=torch.where(positive, 0, dy * ddalpha),
        alpha=torch.where(positive, 0, dy * ddx).sum_to_size(shape).reshape(alpha.shape),
        dy=torch.where(positive, ddx, slopes * ddx + x * ddalpha),
    )


def _broadcast_shape(x: Tensor, alpha: Tensor, options: PreluOptions) -> Ints:
    if alpha.numel() == 1:
        return ()
    if options.mode == "element":
        return tuple(x.shape[1:])
    return (alpha.numel(), *[1] * (x.ndim - 2 if convgrad.channel_axis(options.layout) == 1 else 0))


prelu = Operator(
    "prelu",
    PreluInputs,
    PreluOptions,
    PreluResult,
    new_results=lambda inputs, _options: PreluResult(torch.empty_like(inputs.x)),
    plan_kernel=_plan_prelu,
    derivative=Derivative(_save_inputs, _prelu_backward),
)
prelu_grad = Operator(
    "prelu_grad",
    PreluGradInputs,
    PreluGradOptions,
    PreluGradients,
    new_results=_new_gradients,
    plan_kernel=_plan_grad,
    derivative=Derivative(_save_inputs, _grad_backward),
)
