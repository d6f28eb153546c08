"""PReLU and its gradients as operators."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

import convgrad
from convgrad.torch._autograd import Gradients, asked_for, gradient_arguments
from convgrad.torch._ops.operator import Operator
from convgrad.torch._tensors import expect_tensors, in_common_type, lend, sum_type, where_torch_runs


def prelu(x: Tensor, alpha: Tensor | float, *, mode: str | None = None, layout: str = "channels_first") -> Tensor:
    """Apply the parametric ReLU: `convgrad.prelu` with autograd, to any order."""
    expect_tensors(x=x)
    convgrad.channel_axis(layout)
    if not (mode is None or isinstance(mode, str)):
        raise TypeError(f'mode is {mode!r}; expected None, "all", "channel" or "element"')
    (x,) = in_common_type(x)
    if isinstance(alpha, Real):
        alpha = x.new_full((), float(alpha), dtype=sum_type(x))
    expect_tensors(x=x, alpha=alpha)
    return prelu_operator(x, alpha, mode, layout)


def _new_output(x: Tensor, *_rest: object) -> Tensor:
    return torch.empty_like(x)


def _run_prelu(x: Tensor, alpha: Tensor, mode: str | None, layout: str) -> Tensor:
    y = _new_output(x)
    with where_torch_runs(x):
        convgrad.prelu(lend(x), lend(alpha), mode=mode, layout=layout, out=lend(y))
    return y


def _new_gradients(x: Tensor, alpha: Tensor, _dy: Tensor, wanted: Sequence[bool], *_rest: object) -> Gradients:
    return (
        torch.empty_like(x) if wanted[0] else None,
        x.new_empty(alpha.shape, dtype=sum_type(x)) if wanted[1] else None,
    )


def _run_grad(x: Tensor, alpha: Tensor, dy: Tensor, wanted: Sequence[bool], mode: str | None, layout: str) -> Gradients:
    gradients = _new_gradients(x, alpha, dy, wanted)
    results = gradient_arguments(("x", "alpha"), gradients)
    with where_torch_runs(x):
        convgrad.prelu_grad(lend(x), lend(alpha), lend(dy), mode=mode, layout=layout, **results)
    return gradients


def _keep(ctx: Any, inputs: Sequence[Any], output: object) -> None:
    ctx.save_for_backward(*[value for value in inputs if isinstance(value, Tensor)])
    ctx.options = inputs[-2:]


def _prelu_backward(ctx: Any, dy: Tensor) -> Gradients:
    return *grad_operator(*ctx.saved_tensors, dy, asked_for(ctx, 2), *ctx.options), None, None


def _grad_backward(ctx: Any, ddx: Tensor | None, ddalpha: Tensor | None) -> Gradients:
    """The loss is ``dy * ddx`` where ``x > 0``, and ``dy * (alpha * ddx + x * ddalpha)`` elsewhere."""
    x, alpha, dy = ctx.saved_tensors
    ddx = torch.zeros_like(x) if ddx is None else ddx
    ddalpha = torch.zeros_like(alpha) if ddalpha is None else ddalpha
    shape = _broadcast_shape(x, alpha, *ctx.options)
    slopes, ddalpha, positive = alpha.reshape(shape), ddalpha.reshape(shape), x > 0
    return (
        torch.where(positive, 0, dy * ddalpha),
        torch.where(positive, 0, dy * ddx).sum_to_size(shape).reshape(alpha.shape),
        torch.where(positive, ddx, slopes * ddx + x * ddalpha),
        *[None] * 3,
    )


def _broadcast_shape(x: Tensor, alpha: Tensor, mode: str | None, layout: str) -> Sequence[int]:
    if alpha.numel() == 1:
        return ()
    if mode == "element":
        return tuple(x.shape[1:])
    return (alpha.numel(), *[1] * (x.ndim - 2 if convgrad.channel_axis(layout) == 1 else 0))


prelu_operator = Operator(
    "prelu(Tensor x, Tensor alpha, str? mode, str layout) -> Tensor", _run_prelu, _new_output, _keep, _prelu_backward
)
grad_operator = Operator(
    "prelu_grad(Tensor x, Tensor alpha, Tensor dy, bool[2] wanted, str? mode, str layout) -> (Tensor, Tensor)",
    _run_grad,
    _new_gradients,
    _keep,
    _grad_backward,
)
