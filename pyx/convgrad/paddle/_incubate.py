"""Repairs the way from ``paddle.incubate``'s `resnet_unit` to its kernels, which has three faults.

- The function is written for Paddle's old graphs, and cannot be traced into today's.
- In eager mode it loses `z` and the shortcut, and crashes over the latter as soon as there is a kernel to call.
- The gradient's shape inference crashes unless every gradient is wanted. Old graphs are therefore refused.
"""

import functools
import importlib
import inspect
import math
import types
from collections.abc import Callable
from typing import Any

import paddle

Tensor = Any  # or its stand-in in a graph

_IMAGES_AND_FILTERS = ("x", "filter_x", "z", "filter_z")
_NORM_PARAMETERS = ("scale_x", "bias_x", "scale_z", "bias_z")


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
    if paddle.get_device() != "cpu":
        return stock(*arguments, **keywords)
    if not paddle.framework.in_dynamic_or_pir_mode():
        raise RuntimeError(
            "resnet_unit has no CPU kernel in Paddle's old graphs; expected FLAGS_enable_pir_api to be on"
        )
    given = signature.bind(*arguments, **keywords).arguments
    if not (given["fuse_add"] or given["has_shortcut"]):
        given["z"] = None
    for name in _NORM_PARAMETERS:  # the layer keeps them in float32, whatever its type
        if given[name] is not None and given[name].dtype != given["x"].dtype:
            given[name] = given[name].astype(given["x"].dtype)
    names = [name for name in (*_IMAGES_AND_FILTERS, *_NORM_PARAMETERS) if given[name] is not None]
    given.update(zip(names, _wanting_all_gradients([given[name] for name in names]), strict=True))
    # The operator has the function's parameters in the function's order, and one more before the last.
    *leading, act = given.values()
    use_addto = False
    return paddle._C_ops.resnet_unit(*leading, use_addto, act)[0]


def _wanting_all_gradients(tensors: list[Tensor]) -> list[Tensor]:
    """The same values, such that Paddle asks for the gradients of all or of none, and drops those it did not need."""
    if not paddle.in_dynamic_mode():  # a graph goes by each value's own flag
        return [_trainable_alias(value) if value.stop_gradient else value for value in tensors]
    if not paddle.is_grad_enabled() or all(tensor.stop_gradient for tensor in tensors):
        return tensors
    # Eager mode goes by nodes, and `paddle.grad` leaves out any that do not lead to its targets. So all must come from
    # one node. A PyLayer would spare the copy, but crashes in a second backward pass.
    joined = paddle.concat([tensor.flatten() for tensor in tensors])
    pieces = joined.split([math.prod(tensor.shape) for tensor in tensors])
    return [piece.reshape(tensor.shape) for piece, tensor in zip(pieces, tensors, strict=True)]


def _trainable_alias(value: Tensor) -> Tensor:
    alias = value.detach()
    alias.stop_gradient = False
    return alias
