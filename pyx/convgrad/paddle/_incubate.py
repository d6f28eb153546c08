"""Repairs the way from ``paddle.incubate``'s `resnet_unit` to its kernels, which has three faults.

- The function is written for Paddle's old graphs, and cannot be traced into today's.
- In eager mode it loses `z` and the shortcut, and crashes over the latter as soon as there is a kernel to call.
- The gradient's shape inference crashes unless every gradient is wanted.
"""

import functools
import importlib
import inspect
import types
from collections.abc import Callable
from typing import Any

import paddle

Tensor = Any  # or its stand-in in a graph

_DIFFERENTIABLE = ("x", "filter_x", "scale_x", "bias_x", "z", "filter_z", "scale_z", "bias_z")


def repair_resnet_unit() -> None:
    """The function gets new code and keeps its identity, since a program may have imported it by name already."""
    module: Any = importlib.import_module("paddle.incubate.operators.resnet_unit")
    function = module.resnet_unit
    stock = types.FunctionType(function.__code__, function.__globals__, function.__name__)
    module._resnet_unit_of_convgrad = functools.partial(_resnet_unit, stock, inspect.signature(stock))
    function.__code__ = _redirect.__code__


def _redirect(*arguments: Any, **keywords: Any) -> Tensor:
    # This runs among the globals of Paddle's module.
    return _resnet_unit_of_convgrad(*arguments, **keywords)  # type: ignore[name-defined]  # noqa: F821


def _resnet_unit(
    stock: Callable[..., Tensor], signature: inspect.Signature, *arguments: Any, **keywords: Any
) -> Tensor:
    if paddle.get_device() != "cpu" or not paddle.framework.in_dynamic_or_pir_mode():
        return stock(*arguments, **keywords)
    given = signature.bind(*arguments, **keywords).arguments
    if not (given["fuse_add"] or given["has_shortcut"]):
        given["z"] = None
    names = [name for name in _DIFFERENTIABLE if given[name] is not None]
    given.update(zip(names, _wanting_all_gradients([given[name] for name in names]), strict=True))
    *leading, act = given.values()
    use_addto = False  # the operator's one parameter that the function lacks
    return paddle._C_ops.resnet_unit(*leading, use_addto, act)[0]


def _wanting_all_gradients(tensors: list[Tensor]) -> list[Tensor]:
    """The same values, such that Paddle asks for the gradients of all or of none, and drops those it did not need."""
    if paddle.in_dynamic_mode():
        is_recorded = paddle.is_grad_enabled() and not all(tensor.stop_gradient for tensor in tensors)
        return list(_Joint.apply([_Tie.apply(*tensors), *tensors])) if is_recorded else tensors
    # A graph goes by each value's own flag.
    return [_trainable_alias(value) if value.stop_gradient else value for value in tensors]


def _trainable_alias(value: Tensor) -> Tensor:
    alias = value.detach()
    alias.stop_gradient = False
    return alias


class _Joint(paddle.autograd.PyLayer):  # type: ignore[misc]
    """One node of autograd with all the tensors as results, so that even ``paddle.grad`` needs all or none of them.

    A PyLayer must not return a gradient that is not needed, and is not told which are. But of a list Paddle looks only
    at the first entry. That is a `_Tie`, which is needed whenever any of the others is.
    """

    @staticmethod
    def forward(_ctx: Any, tie_and_tensors: list[Tensor]) -> tuple[Tensor, ...]:
        # Views, since the same tensors or detached ones would count as changed in place.
        return tuple(paddle._C_ops.reshape(tensor, list(tensor.shape)) for tensor in tie_and_tensors[1:])

    @staticmethod
    def backward(_ctx: Any, *gradients: Tensor) -> tuple[list[Tensor]]:
        return ([paddle.zeros([]), *gradients],)


class _Tie(paddle.autograd.PyLayer):  # type: ignore[misc]
    """A zero that depends on all the tensors, and adds nothing to their gradients."""

    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> Tensor:
        ctx.count = len(tensors)
        return paddle.zeros([])

    @staticmethod
    def backward(ctx: Any, _gradient: Tensor) -> tuple[None, ...]:
        return tuple([None] * ctx.count)
