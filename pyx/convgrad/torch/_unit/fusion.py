"""Runs convolution and batch-norm layers as one operator, if they are exactly what that computes."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from convgrad.torch._accelerate.layers import (
    Accelerated,
    AcceleratedConv,
    algorithm_of,
    convolve,
    find_operator_obstacle,
    hand_back,
    method_beneath,
    options_of,
    own_if_padded,
    pad_by_mode,
)
from convgrad.torch._accelerate.patches import BATCH_NORMS, CONVOLUTIONS, has_hooks, has_instance_patch, is_stock
from convgrad.torch._ops.operator import is_intercepted
from convgrad.torch._ops.unit import BATCH_STATISTICS, unit_operator
from convgrad.torch._tensors import in_common_type, operand_types, sum_type

Branch = tuple[Any, Any, Tensor]  # a convolution layer, a batch-norm layer and their input

_TOUCHED = "a layer has a hook, or a patched method"


def find_unit_obstacle(branches: Sequence[Branch], z: Tensor | None) -> str | None:
    """Why the layers have to run one after another, if they do."""
    for conv, bn, image in branches:
        if reason := _find_conv_obstacle(conv, image) or _find_norm_obstacle(bn, image):
            return reason
        if _has_wild_bias(conv):
            return "its convolution's bias is not finite, and so cannot be folded into the norm"
    _, first, x = branches[0]
    if z is not None and (reason := find_operator_obstacle(z)):
        return reason
    if z is not None and len(set(operand_types(x, z))) > 1:
        return "its terms differ in type"
    if any(_uses_batch(bn) != _uses_batch(first) or bn.eps != first.eps for _, bn, _ in branches[1:]):
        return "its two norms differ in mode or eps"
    return None


def run_unfused(branch: Branch, algorithm: str, unit_obstacle: str) -> Tensor:
    conv, bn, x = branch
    if reason := _find_conv_obstacle(conv, x):
        y = hand_back("conv", reason, conv, x)
    else:
        y = convolve(conv, x, conv.weight, conv.bias, _algorithm_for([conv], algorithm))
    return hand_back("batch_norm", unit_obstacle, bn, y)


def _find_conv_obstacle(conv: Any, x: Tensor) -> str | None:
    layer_class = type(conv)
    if isinstance(conv, Accelerated):
        if layer_class._conv_forward is not AcceleratedConv._conv_forward:
            return _TOUCHED
        layer_class = layer_class.__bases__[-1]
    if not (3 <= x.ndim <= 5 and layer_class is CONVOLUTIONS[x.ndim - 3]):
        return "its convolution is not PyTorch's own layer for a batch of this rank"
    if not (_is_untouched(conv) and is_stock(method_beneath(conv, "_conv_forward"))):
        return _TOUCHED
    return find_operator_obstacle(x, conv.weight, conv.bias)


def _find_norm_obstacle(bn: Any, x: Tensor) -> str | None:
    if type(bn) is not BATCH_NORMS[x.ndim - 3]:
        return "its norm is not PyTorch's own batch norm"
    if not _is_untouched(bn):
        return _TOUCHED
    running = [tensor for tensor in (bn.running_mean, bn.running_var) if tensor is not None]
    if len(running) == 1 or any(tensor.requires_grad for tensor in running):
        return "its running statistics are incomplete, or want gradients"
    return find_operator_obstacle(bn.weight, bn.bias, *running)


def _has_wild_bias(conv: Any) -> bool:
    """A tracer or a GPU cannot be asked. There a bias that is not finite still makes its channel NaN."""
    bias = conv.bias
    return bias is not None and bias.is_cpu and not is_intercepted([bias]) and not math.isfinite(bias.detach().sum())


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
    x = own_if_padded(x, options)
    scale, bias, *running = _normalisation(conv, bn, w)
    if shortcut:
        conv_z, bn_z, _ = branches[1]
        options_z = options_of(conv_z, shortcut[0], shortcut[1], algorithm)
        shortcut = [own_if_padded(shortcut[0], options_z), shortcut[1], *_normalisation(conv_z, bn_z, shortcut[1])]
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
