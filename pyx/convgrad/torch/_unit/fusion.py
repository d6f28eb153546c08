"""Runs convolution and batch-norm layers as one operator, if they are exactly what that computes."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from convgrad.torch._accelerate.layers import (
    Accelerated,
    algorithm_of,
    convolve,
    copy_if_padded,
    fall_back,
    has_accelerated_forward,
    method_beneath,
    options_of,
    pad_by_mode,
)
from convgrad.torch._accelerate.patches import BATCH_NORMS, CONVOLUTIONS, has_instance_patch, is_unpatched
from convgrad.torch._interception import find_operator_obstacle, is_intercepted
from convgrad.torch._ops.conv import ConvOptions
from convgrad.torch._ops.norm_steps import NormOptions
from convgrad.torch._ops.operator import needs_gradient
from convgrad.torch._ops.unit import resnet_unit
from convgrad.torch._ops.unit_records import UnitInputs, UnitOptions
from convgrad.torch._private import CONV_FORWARD, has_hooks
from convgrad.torch._tensors import in_common_type, operand_types, sum_type

_HOOKED_OR_PATCHED = "a layer has a hook, or a patched method"


class Branch(NamedTuple):
    """The unit's main path, or its shortcut: two layers and their input."""

    conv: Any
    bn: Any
    x: Tensor


class _BranchOperands(NamedTuple):
    x: Tensor
    w: Tensor
    scale: Tensor
    bias: Tensor
    mean: Tensor
    var: Tensor
    options: ConvOptions


# ---- Whether the layers can be fused


def find_unit_obstacle(branches: Sequence[Branch], z: Tensor | None) -> str | None:
    """Why the layers have to run one after another, if they do."""
    for branch in branches:
        if reason := _find_conv_obstacle(branch.conv, branch.x) or _find_norm_obstacle(branch.bn, branch.x):
            return reason
        if _has_non_finite_bias(branch.conv):
            return "its convolution's bias is not finite, and so cannot be folded into the norm"
    main = branches[0]
    if z is not None and (reason := find_operator_obstacle(z)):
        return reason
    if z is not None and len(set(operand_types(main.x, z))) > 1:
        return "its terms differ in type"
    if any(_uses_batch(other.bn) != _uses_batch(main.bn) or other.bn.eps != main.bn.eps for other in branches[1:]):
        return "its two norms differ in mode or eps"
    return None


def _find_conv_obstacle(conv: Any, x: Tensor) -> str | None:
    layer_class = type(conv)
    if isinstance(conv, Accelerated):
        if not has_accelerated_forward(layer_class):
            return _HOOKED_OR_PATCHED
        layer_class = layer_class.__bases__[-1]
    if not (3 <= x.ndim <= 5 and layer_class is CONVOLUTIONS[x.ndim - 3]):
        return "its convolution is not PyTorch's own layer for a batch of this rank"
    if not (_is_untouched(conv) and is_unpatched(method_beneath(conv, CONV_FORWARD))):
        return _HOOKED_OR_PATCHED
    return find_operator_obstacle(x, conv.weight, conv.bias)


def _find_norm_obstacle(bn: Any, x: Tensor) -> str | None:
    if type(bn) is not BATCH_NORMS[x.ndim - 3]:
        return "its norm is not PyTorch's own batch norm"
    if not _is_untouched(bn):
        return _HOOKED_OR_PATCHED
    running = [tensor for tensor in (bn.running_mean, bn.running_var) if tensor is not None]
    if len(running) == 1 or any(tensor.requires_grad for tensor in running):
        return "its running statistics are incomplete, or want gradients"
    return find_operator_obstacle(bn.weight, bn.bias, *running)


def _has_non_finite_bias(conv: Any) -> bool:
    """A tracer or a GPU cannot be asked. There a bias that is not finite still makes its channel NaN."""
    bias = conv.bias
    return bias is not None and bias.is_cpu and not is_intercepted([bias]) and not math.isfinite(bias.detach().sum())


def _is_untouched(layer: Any) -> bool:
    return is_unpatched(type(layer).forward) and not has_instance_patch(layer) and not has_hooks(layer)


def _uses_batch(bn: Any) -> bool:
    return bool(bn.training or bn.running_mean is None)


# ---- Running them


def run_unfused(branch: Branch, algorithm: str, unit_obstacle: str) -> Tensor:
    conv, x = branch.conv, branch.x
    if reason := _find_conv_obstacle(conv, x):
        y = fall_back("conv", reason, conv, x)
    else:
        y = convolve(conv, x, conv.weight, conv.bias, _algorithm_for([branch], algorithm))
    return fall_back("batch_norm", unit_obstacle, branch.bn, y)


def run_fused(branches: Sequence[Branch], z: Tensor | None, act: str | None, slope: float, algorithm: str) -> Tensor:
    """`z` is a residual that is added as it is."""
    algorithm = _algorithm_for(branches, algorithm)
    factors = in_common_type(*[each for b in branches for each in (pad_by_mode(b.conv, b.x), b.conv.weight)])
    operands = [
        _operands_of(branch, x, w, algorithm)
        for branch, x, w in zip(branches, factors[::2], factors[1::2], strict=True)
    ]
    main, last = operands[0], operands[-1]
    if len(branches) == 1:
        residual = {"z": None if z is None else z.to(main.x.dtype)}
    else:
        residual = {"z": last.x, "w_z": last.w, "scale_z": last.scale, "bias_z": last.bias}
        residual.update({"running_mean_z": last.mean, "running_var_z": last.var})
    inputs = UnitInputs(
        x=main.x, w=main.w, scale=main.scale, bias=main.bias, running_mean=main.mean, running_var=main.var, **residual
    )
    bn = branches[0].bn
    mode = "train" if _uses_batch(bn) else "frozen" if needs_gradient(inputs) else "infer"
    norm = NormOptions(mode, eps=bn.eps, momentum=1.0, act=act, slope=slope)
    y = resnet_unit(inputs, UnitOptions(norm, main=main.options, shortcut=last.options)).y
    for branch, used in zip(branches, operands, strict=True):
        if branch.bn.training and branch.bn.track_running_stats:
            _update_running_statistics(branch, mean=used.mean, var=used.var)
    return y


def _algorithm_for(branches: Sequence[Branch], algorithm: str) -> str:
    """The unit's own `algorithm`, unless any of its layers was accelerated with "direct", or all were with "fast"."""
    of_layers = {algorithm_of(branch.conv) for branch in branches}
    if algorithm == "direct" or "direct" in of_layers:
        return "direct"
    return "fast" if of_layers == {"fast"} else algorithm


def _operands_of(branch: Branch, x: Tensor, w: Tensor, algorithm: str) -> _BranchOperands:
    """The convolution's bias is folded into the norm's, since the operator takes none for a shortcut."""
    bn, conv_bias, channels, dtype = branch.bn, branch.conv.bias, w.shape[0], sum_type(w)
    scale, bias = bn.weight, bn.bias
    if scale is None:
        scale = w.new_ones(channels, dtype=dtype)
    if bias is None:
        bias = w.new_zeros(channels, dtype=dtype)
    if _uses_batch(bn):
        # At a momentum of 1 these become the batch's statistics. The layer's own may have 16 bits, or no momentum.
        mean, var = w.new_zeros(channels, dtype=dtype), w.new_zeros(channels, dtype=dtype)
        if conv_bias is not None:  # the batch's mean cancels it, so its gradient is zero
            bias = bias + 0 * conv_bias
    else:
        mean, var = bn.running_mean, bn.running_var
        if conv_bias is not None:
            bias = bias + conv_bias * (scale * torch.rsqrt(var.to(dtype) + bn.eps))
    options = options_of(branch.conv, x, w, algorithm)
    return _BranchOperands(
        x=copy_if_padded(x, options), w=w, scale=scale, bias=bias, mean=mean, var=var, options=options
    )


def _update_running_statistics(branch: Branch, mean: Tensor, var: Tensor) -> None:
    """Moves them towards the batch's, as the layer itself would."""
    bn, conv_bias = branch.bn, branch.conv.bias
    share, count = bn.momentum or 0.0, bn.num_batches_tracked
    if count is not None:
        count.add_(1)
        if bn.momentum is None:
            share = count.to(var.dtype).reciprocal()
    if bn.running_mean is None:
        return
    if conv_bias is not None:
        mean = (mean + conv_bias.detach()).to(var.dtype)
    targets = [bn.running_mean, bn.running_var]
    if not is_intercepted(targets):  # a tracer would miss a write through `data`
        # PyTorch's batch norm does not count this as a change either, so a graph that saved them stays usable.
        targets = [running.data for running in targets]
    for running, batch in zip(targets, (mean, var), strict=True):
        if running.dtype == batch.dtype:
            running.lerp_(batch, share)
        else:
            running.copy_(torch.lerp(running.to(batch.dtype), batch, share))
