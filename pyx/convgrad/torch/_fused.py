"""Runs convolution and batch-norm layers as one operator, if they are exactly what that computes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from convgrad.torch._layers import (
    Accelerated,
    AcceleratedConv,
    algorithm_of,
    convolve,
    method_beneath,
    options_of,
    pad_by_mode,
    suit_operators,
)
from convgrad.torch._operator import is_intercepted
from convgrad.torch._stock import BATCH_NORMS, CONVOLUTIONS, has_hooks, has_instance_patch, is_stock
from convgrad.torch._tensors import in_common_type, operand_types, sum_type
from convgrad.torch._unit_operator import BATCH_STATISTICS, unit_operator

Branch = tuple[Any, Any, Tensor]  # a convolution layer, a batch-norm layer and their input


def can_fuse(branches: Sequence[Branch], z: Tensor | None) -> bool:
    """If not, the layers run one after another."""
    for conv, bn, image in branches:
        if not (_is_plain_convolution(conv, image) and _is_plain_batch_norm(bn, image)):
            return False
    _, first, x = branches[0]
    if z is not None and not (suit_operators(z) and len(set(operand_types(x, z))) == 1):
        return False
    return all(_uses_batch(bn) == _uses_batch(first) and bn.eps == first.eps for _, bn, _ in branches[1:])


def run_convolution(conv: Any, x: Tensor, algorithm: str) -> Tensor:
    """The convolution of a unit that is not fused."""
    if _is_plain_convolution(conv, x):
        return convolve(conv, x, conv.weight, conv.bias, _algorithm_for([conv], algorithm))
    return conv(x)


def _is_plain_convolution(conv: Any, x: Tensor) -> bool:
    layer_class = type(conv)
    if isinstance(conv, Accelerated):
        if layer_class._conv_forward is not AcceleratedConv._conv_forward:
            return False
        layer_class = layer_class.__bases__[-1]
    return (
        3 <= x.ndim <= 5
        and layer_class is CONVOLUTIONS[x.ndim - 3]
        and _is_untouched(conv)
        and is_stock(method_beneath(conv, "_conv_forward"))
        and suit_operators(x, conv.weight, conv.bias)
    )


def _is_plain_batch_norm(bn: Any, x: Tensor) -> bool:
    if type(bn) is not BATCH_NORMS[x.ndim - 3] or not _is_untouched(bn):
        return False
    running = [tensor for tensor in (bn.running_mean, bn.running_var) if tensor is not None]
    return (
        len(running) != 1
        and not any(tensor.requires_grad for tensor in running)
        and suit_operators(bn.weight, bn.bias, *running)
    )


def _is_untouched(layer: Any) -> bool:
    return is_stock(type(layer).forward) and not has_instance_patch(layer) and not has_hooks(layer)


def _uses_batch(bn: Any) -> bool:
    return bool(bn.training or bn.running_mean is None)


def _algorithm_for(convolutions: Sequence[Any], algorithm: str) -> str:
    """A layer that was accelerated with "direct" stays so inside a unit."""
    return "direct" if "direct" in [algorithm_of(conv) for conv in convolutions] else algorithm


def run_fused(branches: Sequence[Branch], z: Tensor | None, act: str | None, algorithm: str) -> Tensor:
    """`z` is a residual that is added as it is."""
    factors = [tensor for conv, _, image in branches for tensor in (pad_by_mode(conv, image), conv.weight)]
    x, w, *shortcut = in_common_type(*factors)
    conv, bn, _ = branches[0]
    algorithm = _algorithm_for([branch[0] for branch in branches], algorithm)
    options = options_z = options_of(conv, x, w, algorithm)
    scale, bias, *running = _normalisation(conv, bn, w)
    if shortcut:
        conv_z, bn_z, _ = branches[1]
        options_z = options_of(conv_z, shortcut[0], shortcut[1], algorithm)
        shortcut = [*shortcut, *_normalisation(conv_z, bn_z, shortcut[1])]
    else:
        shortcut = [None if z is None else z.to(x.dtype), *[None] * 5]
    tensors = [x, w, scale, bias, *shortcut[:4], *running, *shortcut[4:]]
    if _uses_batch(bn):
        mode = "train"
    elif torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors):
        mode = "frozen"
    else:
        mode = "infer"
    y, _, statistics, _ = unit_operator(*tensors, mode, bn.eps, act, *options[:-1], *options_z[:-1])
    for index, (conv, bn, _) in enumerate(branches):
        if bn.training and bn.track_running_stats:
            mean, var = statistics[index, BATCH_STATISTICS].unbind()
            _track(bn, mean, var, conv.bias)
    return y


def _normalisation(conv: Any, bn: Any, w: Tensor) -> list[Any]:
    """The scale, the bias with the convolution's own folded in, and the mean and variance unless the batch's serve."""
    scale, bias, offset = bn.weight, bn.bias, conv.bias
    if scale is None:
        scale = w.new_ones(w.shape[0], dtype=sum_type(w))
    if bias is None:
        bias = w.new_zeros(w.shape[0], dtype=sum_type(w))
    if _uses_batch(bn):
        # The batch's mean cancels the offset, so its gradient is zero.
        return [scale, bias if offset is None else bias + 0 * offset, None, None]
    mean, var = bn.running_mean, bn.running_var
    if offset is not None:
        bias = bias + offset * (scale * torch.rsqrt(var.to(sum_type(w)) + bn.eps))
    return [scale, bias, mean, var]


def _track(bn: Any, mean: Tensor, var: Tensor, offset: Tensor | None) -> None:
    """Moves the running statistics towards the batch's, as the layer itself would."""
    share, count = bn.momentum or 0.0, bn.num_batches_tracked
    if count is not None:
        count.add_(1)
        if bn.momentum is None:
            share = count.to(var.dtype).reciprocal()
    if bn.running_mean is None:
        return
    if offset is not None:
        mean = (mean + offset.detach()).to(var.dtype)
    targets = [bn.running_mean, bn.running_var]
    if not is_intercepted(targets):  # a tracer would miss a write through `data`
        # PyTorch's batch norm does not count this as a change either, so a graph that saved them stays usable.
        targets = [running.data for running in targets]
    for running, batch in zip(targets, (mean, var), strict=True):
        if running.dtype == batch.dtype:
            running.lerp_(batch, share)
        else:
            running.copy_(torch.lerp(running.to(batch.dtype), batch, share))
