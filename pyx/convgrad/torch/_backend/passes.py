"""Both passes of `resnet_unit` or `normalize` on one kind of call, with autograd."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from convgrad.torch import _bridge
from convgrad.torch._autograd import Gradients, asked_for
from convgrad.torch._backend.steps import CURVES
from convgrad.torch._ops.conv import call_for, conv_operator
from convgrad.torch._ops.operator import find_interception, find_odd_tensor
from convgrad.torch._planning.cache import Ints, Left, dense_strides, maker
from convgrad.torch._planning.convolution import Layer
from convgrad.torch._report import recorded

_INPUTS = 6  # x, w, offset, scale, bias and z. The offset is the convolution's own bias, which the unit has not.


class Passes:
    """`shape` is the output's. Without a `layer` it is a norm alone, and `groups` is 0 for a batch norm."""

    def __init__(
        self,
        steps: str,
        shape: Ints,
        dtype: torch.dtype,
        channels_last: bool,
        layer: Layer | None,
        *,
        groups: int,
        uses_batch: bool,
        momentum: float,
        eps: float,
        act: str | None,
        slope: float,
    ) -> None:
        self.layer, self.groups, self.uses_batch = layer, groups, uses_batch
        self.momentum, self.eps, self.act = momentum, eps, act
        name = "normalize" if layer is None else "resnet_unit"
        self.backward_name = f"{name}_grad{steps}"

        def call(name: str, mode: str) -> _bridge.Call:
            options: dict[str, Any] = {"mode": mode, "momentum": 1 - momentum, "eps": eps, "act": act, "slope": slope}
            if layer is None:
                return _bridge.Call(name, groups=groups, **options)
            return call_for(name, layer.options, **options)

        mode = "train" if uses_batch else "frozen"
        self._forward, self._backward = call(name, mode), call(f"{name}_grad", mode)
        self._infer = None if uses_batch and not groups else call(name, "infer")
        wide, images = torch.promote_types(dtype, torch.float32), shape[0] if groups else 1
        mask_bytes = images * ((math.prod(shape) // images + 7) // 8)
        self._strides, self._new_image = dense_strides(shape, channels_last), maker(shape, dtype, channels_last)
        self._new_mask = maker((mask_bytes,), torch.uint8, wanted=act is not None and act not in CURVES)
        self._new_statistic = maker((images, groups) if groups else shape[1:2], wide)
        self._new_sums = maker(shape[1:2], wide)
        self._new_dx = self._new_image if layer is None else maker(layer.x, dtype, channels_last)

    def apply(self, *arguments: Any) -> Any:
        """Takes the values of `Chain.inputs`."""
        (x, w, offset, scale, bias, z), running = arguments[:_INPUTS], arguments[_INPUTS : _INPUTS + 2]
        if offset is not None and not math.isfinite(offset.detach().sum()):
            raise Left("its convolution's bias is not finite, and so cannot be folded into the norm")
        if not (
            torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in arguments[:_INPUTS])
        ):
            return self.forward(arguments[:_INPUTS], running, saves=self._infer is None)[0]
        if bias is not None and self.act in CURVES:  # whose gradient reads it, while eager PyTorch lets it change
            bias = bias.clone()
        return _Fused.apply(x, w, offset, scale, bias, z, running, self)

    def apply_as_instance_norm(self, x: Tensor, w: None, offset: None, scale: Tensor | None, *rest: Any) -> Any:
        """PyTorch's keeps a copy of its scale, and of an input that is not contiguous."""
        return self.apply(x.contiguous(), w, offset, scale if scale is None else scale.clone(), *rest)

    def forward(self, inputs: Sequence[Any], running: Sequence[Any], saves: bool) -> tuple[Any, list[Any]]:
        """Returns y and the state: the mask, the mean, invstd, and a unit's convolution."""
        x, w, offset, scale, bias, z = inputs
        mean, var = running
        if offset is not None and not self.uses_batch:
            mean = mean.to(torch.promote_types(mean.dtype, torch.float32)) - offset
        statistics = [self._new_statistic(), self._new_statistic()] if saves else [None, None]
        state, y = [self._new_mask() if saves else None, *statistics], self._new_image()
        call = self._forward if saves else self._infer
        assert call is not None
        if w is None:
            call(x, scale, bias, z, mean, var, y, *state)
            return y, state
        state.append(self._new_image() if saves else None)
        call(x, scale, bias, z, mean, var, w, y, *state)
        if offset is not None and self.uses_batch:
            # Like PyTorch's own update, this does not count as a change of a tensor that a graph has saved.
            mean.data.add_(offset.detach(), alpha=self.momentum)
        return y, state

    def backward(self, dy: Tensor, x: Tensor, w: Any, rest: Sequence[Any], wanted: Sequence[bool]) -> Gradients:
        _, scale, bias, mask, mean, invstd, *conv = rest
        wants_x, wants_w, wants_offset, wants_scale, wants_bias, wants_z = wanted
        dscale = self._new_sums() if wants_scale else None
        dbias = self._new_sums() if wants_bias or wants_offset else None
        dw, dx = torch.empty_like(w) if wants_w else None, self._new_dx() if wants_x else None
        dz = self._new_image() if wants_z and self.act else None
        if w is None:
            self._backward(self._in_order(x), scale, bias, None, mask, mean, invstd, dy, dx, dscale, dbias, dz)
        else:
            stored = self._in_order(conv[0])
            self._backward(x, scale, bias, None, mask, mean, invstd, dy, w, stored, dx, dscale, dbias, dz, dw)
        doffset = None
        if wants_offset and dbias is not None:  # the batch's mean cancels it, but for a NaN
            doffset = (dbias * 0 if self.uses_batch else dbias) * scale * invstd
        return dx, dw, doffset, dscale, dbias if wants_bias else None, dy if wants_z and dz is None else dz

    def _in_order(self, image: Tensor) -> Any:
        """The mask follows its strides, which a saved-tensor hook may have changed."""
        if image.stride() == self._strides:
            return image
        copy: Any = self._new_image()
        return copy.copy_(image)

    def backward_in_steps(
        self, dy: Tensor, x: Tensor, w: Any, rest: Sequence[Any], wanted: Sequence[bool]
    ) -> Gradients:
        """`backward` in operators that autograd and the transforms can follow."""
        differentiable = torch.is_grad_enabled()
        if self.act is not None and self.act not in CURVES:
            with torch.no_grad():
                ones = torch.ones((), dtype=dy.dtype, device=dy.device).expand(dy.shape)
                slopes = self.backward(ones, x, w, rest, [False] * (_INPUTS - 1) + [True])[-1]
            dy = torch.where(slopes == 0, 0, dy * slopes)
        with torch.enable_grad(), torch.autocast("cpu", enabled=False):
            # Through views, so that no input is reached by way of another.
            inputs = [tensor if tensor is None else tensor.view_as(tensor) for tensor in (x, w, *rest[:3])]
            sources = [tensor for tensor, wants in zip(inputs, wanted, strict=False) if wants]
            y = self._recompute(inputs, *rest[4:6])
            found = iter(torch.autograd.grad(y, sources, dy, create_graph=differentiable) if sources else ())
        return *[next(found) if wants else None for wants in wanted[:-1]], dy if wanted[-1] else None

    def _recompute(self, inputs: Sequence[Any], mean: Tensor, invstd: Tensor) -> Tensor:
        """All but z and a ReLU."""
        x, w, offset, scale, bias = inputs
        if self.layer is not None:
            x = conv_operator(x, w, offset, *self.layer.options)
        if self.groups:
            y = functional.group_norm(x, self.groups, scale, bias, self.eps)
        elif self.uses_batch:
            y = functional.batch_norm(x, None, None, scale, bias, True, 0.0, self.eps)
        else:
            each = (-1, *[1] * (x.ndim - 2))
            centre = mean if offset is None else mean + offset.detach()
            y = (x - centre.view(each)) * (invstd if scale is None else invstd * scale).view(each)
            y = (y if bias is None else y + bias.view(each)).to(x.dtype)
        return getattr(functional, self.act)(y) if self.act in CURVES else y


class _Fused(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        *inputs, running, ctx.passes = arguments
        y, state = ctx.passes.forward(inputs, running, True)
        x, w, offset, scale, bias, _ = inputs
        ctx.save_for_backward(x, w, scale, *state)
        ctx.biases = offset, bias  # not saved, since they may change, as in eager PyTorch
        return y

    @staticmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, dy: Tensor) -> Gradients:
        passes, (offset, bias), (x, w, scale, *state) = ctx.passes, ctx.biases, ctx.saved_tensors
        arguments = dy, x, w, (offset, scale, bias, *state), asked_for(ctx, _INPUTS)
        reason = (
            "it is itself differentiated" if torch.is_grad_enabled() else find_interception() or find_odd_tensor([dy])
        )
        gradients = recorded(
            passes.backward_name, reason, passes.backward_in_steps if reason else passes.backward, arguments
        )
        return *gradients, None, None
