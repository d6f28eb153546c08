"""Runs convolution and batch-norm layers as one call of `convgrad.resnet_unit`.

Its saved state is no tensor, so this is an ``autograd.Function`` and not an operator that a compiler could trace.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import convgrad
from convgrad.torch._autograd import Gradients, asked_for, gradient_arguments, has_tangent, refuse_tangents
from convgrad.torch._conv import Options, new_output
from convgrad.torch._layers import are_ordinary, options_of, pad_by_mode
from convgrad.torch._tensors import in_common_type, is_channels_last, lend, new_image, sum_type, torch_threads

Branch = tuple[Any, Any, Tensor]  # a convolution layer, a batch-norm layer and their input
_NAMES = ("x", "w", "scale", "bias", "z", "w_z", "scale_z", "bias_z")


def has_hooks(layer: Any) -> bool:
    return bool(layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks or layer._backward_pre_hooks)


def can_fuse(branches: Sequence[Branch], z: Tensor | None) -> bool:
    """If not, the layers run one after another."""
    if torch.compiler.is_compiling() or len({(_uses_batch(bn), bn.eps) for _, bn, _ in branches}) > 1:
        return False
    for conv, bn, image in branches:
        if has_hooks(conv) or has_hooks(bn) or has_tangent(*conv.parameters(), *bn.parameters()):
            return False
        if not are_ordinary(image, z, cuda=True) or image.ndim != len(conv.kernel_size) + 2:
            return False
    return True


def _uses_batch(bn: Any) -> bool:
    return bool(bn.training or bn.running_mean is None)


@dataclass
class _Part:
    """One branch, ready for convgrad."""

    tensors: list[Tensor]  # the image, the filter, the scale and the bias
    options: Options
    mean: Tensor  # the running statistics, or in training, arrays that receive the batch's
    var: Tensor
    offset: Tensor | None  # the convolution's bias

    def batch_norm(self, scale: Tensor, bias: Tensor) -> convgrad.BatchNorm:
        return convgrad.BatchNorm(lend(scale), lend(bias), lend(self.mean), lend(self.var))


def run_fused(branches: Sequence[Branch], z: Tensor | None, act: str | None) -> Tensor:
    """`z` is a residual that is added as it is."""
    factors = [tensor for conv, _, image in branches for tensor in (pad_by_mode(conv, image), conv.weight)]
    factors = in_common_type(*factors)
    parts = [_prepare(conv, bn, *factors[2 * index : 2 * index + 2]) for index, (conv, bn, _) in enumerate(branches)]
    tensors = [tensor for part in parts for tensor in part.tensors] + ([] if z is None else [z.to(factors[0].dtype)])
    bn = branches[0][1]
    needs_gradient = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    mode = "train" if _uses_batch(bn) else "frozen" if needs_gradient else "infer"
    y = _FusedUnit.apply(*tensors, parts, {"act": act, "mode": mode, "eps": bn.eps})
    for (_, bn, _), part in zip(branches, parts, strict=True):
        if bn.training and bn.track_running_stats:
            _track(bn, part)
    return y


def _prepare(conv: Any, bn: Any, image: Tensor, w: Tensor) -> _Part:
    offset = conv.bias
    ones = w.new_ones(len(w), dtype=sum_type(w))
    scale, bias = bn.weight, bn.bias
    scale, bias = ones if scale is None else scale, torch.zeros_like(ones) if bias is None else bias
    if _uses_batch(bn):
        mean, var = torch.zeros_like(ones), torch.zeros_like(ones)
        if offset is not None:
            bias = bias + 0 * offset  # the batch's mean cancels it, so its gradient is zero
    else:
        mean, var = bn.running_mean, bn.running_var
        if offset is not None:
            bias = bias + offset * (scale * torch.rsqrt(var.to(ones.dtype) + bn.eps))
    return _Part([image, w, scale, bias], options_of(conv, image, w), mean, var, offset)


@torch.no_grad()  # type: ignore[untyped-decorator]
def _track(bn: Any, part: _Part) -> None:
    """Moves the running statistics towards the batch's, as the layer itself would."""
    share = bn.momentum or 0.0
    if bn.num_batches_tracked is not None:
        bn.num_batches_tracked.add_(1)
        share = 1 / float(bn.num_batches_tracked) if bn.momentum is None else share
    mean = part.mean if part.offset is None else part.mean + part.offset
    for running, batch in (bn.running_mean, mean), (bn.running_var, part.var):
        if running is not None:
            # PyTorch's batch norm does not count this as a change either, so a graph that saved them stays usable.
            running.data.copy_(torch.lerp(running.to(batch.dtype), batch, share))


class _FusedUnit(torch.autograd.Function):  # type: ignore[misc]
    """Takes the tensors in the order of `_NAMES`, then the parts and the options."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *tensors, parts, options = arguments
        x, w, scale, bias, z, *second = tensors if len(tensors) > 4 else [*tensors, None]
        if second:
            geometry = parts[1].options.keywords()
            del geometry["algorithm"]
            shortcut = convgrad.Shortcut(lend(second[0]), parts[1].batch_norm(*second[1:]), **geometry)
            options = options | {"shortcut": shortcut}
        y, bn = new_output(x, w, None, *parts[0].options), parts[0].batch_norm(scale, bias)
        with torch_threads():
            _, ctx.state = convgrad.resnet_unit(
                lend(x), lend(w), bn, z=lend(z), momentum=0, out=lend(y), **parts[0].options.keywords(), **options
            )
        read_again = [*tensors[:3], *(tensors[4:7] if second else ())]
        ctx.save_for_backward(*read_again)  # only so that autograd notices a change of their values
        ctx.addresses = [(tensor.detach(), tensor.data_ptr()) for tensor in read_again]
        ctx.outlines = [(tensor.shape, tensor.ndim > 1 and is_channels_last(tensor)) for tensor in tensors]
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Gradients:
        if torch.is_grad_enabled():
            raise NotImplementedError("ResnetUnit has no double backward; use accelerate on the separate layers")
        refuse_tangents(dy)
        ctx.saved_tensors  # noqa: B018  # reading them makes the check
        if any(tensor.data_ptr() != address for tensor, address in ctx.addresses):
            raise RuntimeError(
                "an operand of ResnetUnit has moved since the forward pass; expected its storage to stay"
            )
        gradients = tuple(
            _new_gradient(dy, *outline) if wanted else None
            for outline, wanted in zip(ctx.outlines, asked_for(ctx, len(ctx.outlines)), strict=True)
        )
        results = gradient_arguments(_NAMES[: len(gradients)], gradients)
        with torch_threads():
            convgrad.resnet_unit_grad(ctx.state, lend(dy), **results)
        # Autograd frees only tensors, and the graph lives as long as the loss does.
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            ctx.state = ctx.addresses = None
        return *gradients, None, None


def _new_gradient(dy: Tensor, shape: Sequence[int], channels_last: bool) -> Tensor:
    return new_image(dy, shape, channels_last) if len(shape) > 1 else dy.new_empty(shape, dtype=sum_type(dy))
