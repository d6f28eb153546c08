"""``act(norm(x) + z)`` and its gradients as two operators, for a batch norm or a group norm. They run on the CPU."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from convgrad.torch import _bridge
from convgrad.torch._ops import norm_steps
from convgrad.torch._ops.norm_derivative import Biases, SavedState, gradients_in_steps, norm_in_steps
from convgrad.torch._ops.norm_steps import NormOptions, new_statistic, on_dense_inputs
from convgrad.torch._ops.operator import Derivative, Kernel, Operator, Updates
from convgrad.torch._ops.schema import Names
from convgrad.torch._tensors import new_image


class NormalizeInputs(NamedTuple):
    x: Tensor
    scale: Tensor | None = None
    bias: Tensor | None = None
    z: Tensor | None = None
    running_mean: Tensor | None = None
    running_var: Tensor | None = None
    alpha: Tensor | None = None  # the slopes of a "prelu", one per channel


class NormalizeOptions(NamedTuple):
    norm: NormOptions
    groups: int  # 0 for a batch norm
    channels_last: bool  # the memory order of y and of dx


class NormalizeResults(NamedTuple):
    y: Tensor
    mask: Tensor | None = None
    mean: Tensor | None = None
    invstd: Tensor | None = None


class NormalizeGradInputs(NamedTuple):
    dy: Tensor
    x: Tensor
    scale: Tensor | None
    mean: Tensor
    invstd: Tensor
    mask: Tensor | None = None
    # Only for an activation whose gradient needs its input.
    bias: Tensor | None = None
    z: Tensor | None = None
    alpha: Tensor | None = None


class NormalizeGradOptions(NamedTuple):
    wanted: Names  # of the fields of NormalizeInputs
    forward: NormalizeOptions


class NormalizeGradients(NamedTuple):
    dx: Tensor | None
    dscale: Tensor | None
    dbias: Tensor | None
    dz: Tensor | None
    dalpha: Tensor | None


# ---- The kernels


def _new_results(inputs: NormalizeInputs, options: NormalizeOptions) -> NormalizeResults:
    y = new_image(inputs.x, inputs.x.shape, options.channels_last)
    if options.norm.mode == "infer":
        return NormalizeResults(y)
    batch, channels = y.shape[:2]
    shape = (batch, options.groups) if options.groups else (channels,)
    mask = norm_steps.new_mask(y, options.norm, parts=batch if options.groups else 1)
    return NormalizeResults(y, mask=mask, mean=new_statistic(y, shape), invstd=new_statistic(y, shape))


def _plan_normalize(inputs: NormalizeInputs, options: NormalizeOptions) -> Kernel[NormalizeInputs, NormalizeResults]:
    kernel = _bridge.Kernel(
        "normalize", NormalizeInputs, NormalizeResults, norm=options.norm, norm_groups=options.groups
    )
    return on_dense_inputs(kernel, inputs, {"x": options.channels_last})


def _new_gradients(inputs: NormalizeGradInputs, options: NormalizeGradOptions) -> NormalizeGradients:
    x, wanted, channels_last = inputs.x, options.wanted, options.forward.channels_last
    return NormalizeGradients(
        dx=new_image(x, x.shape, channels_last) if "x" in wanted else None,
        dscale=new_statistic(x, x.shape[1:2]) if "scale" in wanted else None,
        dbias=new_statistic(x, x.shape[1:2]) if "bias" in wanted else None,
        dz=new_image(x, x.shape, channels_last) if "z" in wanted else None,
        dalpha=new_statistic(x, x.shape[1:2]) if "alpha" in wanted else None,
    )


def _plan_grad(
    inputs: NormalizeGradInputs, options: NormalizeGradOptions
) -> Kernel[NormalizeGradInputs, NormalizeGradients]:
    forward = options.forward
    kernel = _bridge.Kernel(
        "normalize_grad", NormalizeGradInputs, NormalizeGradients, norm=forward.norm, norm_groups=forward.groups
    )
    return on_dense_inputs(kernel, inputs, {"x": forward.channels_last, "mask": False, "mean": False, "invstd": False})


# ---- The derivative


_state = SavedState(NormalizeInputs, NormalizeResults, NormalizeGradInputs)


def _backward(ctx: Any, wanted: Names, gradient: NormalizeResults) -> NormalizeInputs:
    if (dy := gradient.y) is None:
        return NormalizeInputs(x=None)
    saved, options = _state.restore(ctx, dy, normalize)
    if torch.is_grad_enabled():
        return _gradients_in_steps(saved, ctx.biases, wanted, options)
    dz_is_dy = "z" in wanted and options.norm.act is None
    computed = [name for name in wanted if name != "z"] if dz_is_dy else wanted
    found = normalize_grad(saved, NormalizeGradOptions(computed, options))
    dz = dy if dz_is_dy else found.dz
    return NormalizeInputs(x=found.dx, scale=found.dscale, bias=found.dbias, z=dz, alpha=found.dalpha)


def _gradients_in_steps(
    saved: NormalizeGradInputs, biases: Biases, wanted: Names, options: NormalizeOptions
) -> NormalizeInputs:
    def before_activation(inputs: NormalizeInputs) -> Tensor:
        vectors = {"scale": inputs.scale, "bias": inputs.bias, "mean": saved.mean, "invstd": saved.invstd}
        y = norm_in_steps(inputs.x, options.norm, groups=options.groups, **vectors)
        return y if inputs.z is None else y + inputs.z

    def z_gradient(dy: Tensor) -> Tensor:
        return normalize_grad(saved._replace(dy=dy), NormalizeGradOptions(["z"], options)).dz

    return gradients_in_steps(
        normalize_grad.name,
        saved,
        biases,
        wanted,
        options.norm,
        input_type=NormalizeInputs,
        before_activation=before_activation,
        z_gradient=z_gradient,
    )


normalize = Operator(
    "normalize",
    NormalizeInputs,
    NormalizeOptions,
    NormalizeResults,
    new_results=_new_results,
    plan_kernel=_plan_normalize,
    derivative=Derivative(_state.save, _backward, of_first_result_only=True),
    updates=Updates(("running_mean", "running_var"), happen=norm_steps.is_training),
    label=norm_steps.label_of,
)
normalize_grad = Operator(
    "normalize_grad",
    NormalizeGradInputs,
    NormalizeGradOptions,
    NormalizeGradients,
    new_results=_new_gradients,
    plan_kernel=_plan_grad,
    label=lambda options: norm_steps.label_of(options.forward),
)
