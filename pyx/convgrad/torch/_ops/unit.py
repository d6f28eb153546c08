"""``act(bn(conv(x)) + r)`` and its gradients as two operators, where ``r`` is `z` or ``bn_z(conv_z(z))``."""

from typing import Any

import torch
from torch import Tensor

from convgrad.torch._ops import norm_steps, unit_kernels
from convgrad.torch._ops.conv import ConvInputs, conv, count_flops, count_gradient_flops
from convgrad.torch._ops.norm_derivative import Biases, SavedState, gradients_in_steps, norm_in_steps
from convgrad.torch._ops.operator import Derivative, Operator, Updates
from convgrad.torch._ops.schema import Names
from convgrad.torch._ops.unit_records import (
    UnitGradients,
    UnitGradInputs,
    UnitGradOptions,
    UnitInputs,
    UnitOptions,
    UnitResults,
)

_state = SavedState(UnitInputs, UnitResults, UnitGradInputs)


def _backward(ctx: Any, wanted: Names, gradient: UnitResults, added: Tensor | None = None) -> UnitInputs:
    if gradient.y is None:
        return UnitInputs(*[None] * len(UnitInputs._fields))
    saved, options = _state.restore(ctx, gradient.y, resnet_unit)
    if torch.is_grad_enabled():
        return _gradients_in_steps(saved, ctx.biases, wanted, options)
    return _fused_gradients(saved if added is None else saved._replace(added_to_dx=added), wanted, options)


def _fused_gradients(saved: UnitGradInputs, wanted: Names, options: UnitOptions) -> UnitInputs:
    computed = list(wanted)
    if dz_is_dy := "z" in wanted and options.norm.act is None and saved.w_z is None:
        computed.remove("z")
    if "conv_bias" in wanted:  # whose gradient follows from the other bias's
        computed = [name for name in computed if name not in ("conv_bias", "bias")] + ["bias"]
    found = resnet_unit_grad(saved, UnitGradOptions(computed, options))
    dconv_bias = None
    if "conv_bias" in wanted and found.dbias is not None:  # the batch's mean cancels it, but for a NaN
        dconv_bias = (found.dbias * 0 if options.norm.mode == "train" else found.dbias) * saved.scale * saved.invstd
    return UnitInputs(
        x=found.dx,
        w=found.dw,
        scale=found.dscale,
        bias=found.dbias if "bias" in wanted else None,
        running_mean=None,
        running_var=None,
        conv_bias=dconv_bias,
        z=saved.dy if dz_is_dy else found.dz,
        w_z=found.dw_z,
        scale_z=found.dscale_z,
        bias_z=found.dbias_z,
        alpha=found.dalpha,
    )


def _gradients_in_steps(saved: UnitGradInputs, biases: Biases, wanted: Names, options: UnitOptions) -> UnitInputs:
    norm = options.norm

    def before_activation(inputs: UnitInputs) -> Tensor:
        y = conv(ConvInputs(x=inputs.x, w=inputs.w, bias=inputs.conv_bias), options.main).y
        mean = saved.mean if inputs.conv_bias is None else saved.mean + inputs.conv_bias.detach()
        y = norm_in_steps(y, norm, scale=inputs.scale, bias=inputs.bias, mean=mean, invstd=saved.invstd)
        if inputs.w_z is None:
            return y if inputs.z is None else y + inputs.z
        r = conv(ConvInputs(x=inputs.z, w=inputs.w_z), options.shortcut).y
        return y + norm_in_steps(
            r, norm, scale=inputs.scale_z, bias=inputs.bias_z, mean=saved.mean_z, invstd=saved.invstd_z
        )

    def z_gradient(dy: Tensor) -> Tensor:
        no_shortcut = dict.fromkeys(["z", "w_z", "scale_z", "conv_z", "mean_z", "invstd_z"])
        return resnet_unit_grad(saved._replace(dy=dy, **no_shortcut), UnitGradOptions(["z"], options)).dz

    return gradients_in_steps(
        resnet_unit_grad.name,
        saved,
        biases,
        wanted,
        norm,
        input_type=UnitInputs,
        before_activation=before_activation,
        z_gradient=z_gradient,
    )


def _count_flops(inputs: Any, _options: UnitOptions, results: Any) -> int:
    return sum(count_flops(w, results.y) for w in (inputs.w, inputs.w_z) if w is not None)


def _count_gradient_flops(inputs: Any, options: UnitGradOptions, _gradients: object) -> int:
    wanted, dy = options.wanted, inputs.dy
    flops = count_gradient_flops(inputs.w, dy, options.forward.main, wants_x="x" in wanted, wants_w="w" in wanted)
    if inputs.w_z is None:
        return flops
    shortcut = options.forward.shortcut
    return flops + count_gradient_flops(inputs.w_z, dy, shortcut, wants_x="z" in wanted, wants_w="w_z" in wanted)


resnet_unit = Operator(
    "resnet_unit",
    UnitInputs,
    UnitOptions,
    UnitResults,
    new_results=unit_kernels.new_results,
    plan_kernel=unit_kernels.plan_unit,
    derivative=Derivative(_state.save, _backward, of_first_result_only=True),
    updates=Updates(("running_mean", "running_var", "running_mean_z", "running_var_z"), happen=norm_steps.is_training),
    flops=_count_flops,
    label=norm_steps.label_of,
)
resnet_unit_grad = Operator(
    "resnet_unit_grad",
    UnitGradInputs,
    UnitGradOptions,
    UnitGradients,
    new_results=unit_kernels.new_gradients,
    plan_kernel=unit_kernels.plan_unit_grad,
    flops=_count_gradient_flops,
    label=lambda options: norm_steps.label_of(options.forward),
)
