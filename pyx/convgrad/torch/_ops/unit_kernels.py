"""The fused unit's results, and the kernels that fill them: the C table on the CPU, convgrad's functions on a GPU."""

import functools
from typing import Any

import torch
from torch import Tensor

import convgrad
from convgrad.torch import _bridge
from convgrad.torch._ops.conv import new_output
from convgrad.torch._ops.norm_steps import NormOptions, new_mask, new_statistic, on_dense_inputs
from convgrad.torch._ops.operator import Kernel
from convgrad.torch._ops.unit_records import (
    UnitGradients,
    UnitGradInputs,
    UnitGradOptions,
    UnitInputs,
    UnitOptions,
    UnitResults,
)
from convgrad.torch._tensors import lend, lend_gradients, new_image, sum_type, where_torch_runs

_STATE = UnitResults._fields[1:]  # convgrad's `state` has the same names


def new_results(inputs: UnitInputs, options: UnitOptions) -> UnitResults:
    y = new_output(inputs.x, inputs.w, options.main)
    if options.norm.mode == "infer":
        return UnitResults(y)
    state = {"mask": new_mask(y, options.norm)}
    for suffix in [""] if inputs.w_z is None else ["", "_z"]:
        state[f"conv{suffix}"] = new_image(y, y.shape, options.main.y_channels_last)
        state[f"mean{suffix}"], state[f"invstd{suffix}"] = (new_statistic(y, y.shape[1:2]) for _ in range(2))
    return UnitResults(y, **state)


def new_gradients(inputs: UnitGradInputs, options: UnitGradOptions) -> UnitGradients:
    dy, main, shortcut = inputs.dy, options.forward.main, options.forward.shortcut

    def new_gradient(name: str) -> Tensor:
        if name == "x":
            return new_image(dy, inputs.x.shape, main.x_channels_last)
        if name == "z" and inputs.z is not None and inputs.w_z is not None:
            return new_image(dy, inputs.z.shape, shortcut.x_channels_last)
        if name == "z":
            return new_image(dy, dy.shape, main.y_channels_last)
        return torch.empty_like(getattr(inputs, name)) if name in ("w", "w_z") else new_statistic(dy, dy.shape[1:2])

    wanted = {f"d{name}": new_gradient(name) for name in options.wanted}
    return UnitGradients(**dict.fromkeys(UnitGradients._fields) | wanted)


def plan_unit(inputs: UnitInputs, options: UnitOptions) -> Kernel[UnitInputs, UnitResults]:
    assert options.main.padding_mode == options.shortcut.padding_mode == "zeros"
    kernel: Kernel[UnitInputs, UnitResults]
    if _suits_bridge(inputs.x):
        bridge_options = _bridge_options(options, inputs.w_z)
        kernel = _bridge.Kernel("resnet_unit", UnitInputs, UnitResults, ignored=["conv_bias"], **bridge_options)
    else:
        kernel = functools.partial(_call_unit, options)
    return kernel if inputs.conv_bias is None else functools.partial(_run_with_conv_bias, kernel, options.norm)


def plan_unit_grad(inputs: UnitGradInputs, options: UnitGradOptions) -> Kernel[UnitGradInputs, UnitGradients]:
    kernel: Kernel[UnitGradInputs, UnitGradients]
    if _suits_bridge(inputs.dy):
        bridge_options = _bridge_options(options.forward, inputs.w_z)
        kernel = _bridge.Kernel("resnet_unit_grad", UnitGradInputs, UnitGradients, **bridge_options)
    else:
        kernel = functools.partial(_call_unit_grad, options.forward)
    channels_last = options.forward.main.y_channels_last
    return on_dense_inputs(kernel, inputs, {"conv": channels_last, "conv_z": channels_last, "mask": False})


def _run_with_conv_bias(
    kernel: Kernel[UnitInputs, UnitResults], norm: NormOptions, inputs: UnitInputs, results: UnitResults
) -> None:
    """convgrad's unit has no such bias. It only shifts the mean, so the running mean alone takes it into account."""
    assert inputs.conv_bias is not None
    mean, conv_bias = inputs.running_mean, inputs.conv_bias.detach()
    if norm.mode == "train":
        kernel(inputs, results)
        # Like PyTorch's own update, this does not count as a change of a tensor that a graph has saved.
        mean.data.add_(conv_bias, alpha=norm.momentum)
    else:
        kernel(inputs._replace(running_mean=mean.to(sum_type(mean)) - conv_bias), results)


def _suits_bridge(image: Tensor) -> bool:
    return bool(image.is_cpu)


def _bridge_options(options: UnitOptions, w_z: Tensor | None) -> dict[str, Any]:
    return {"norm": options.norm, "conv": options.main, "shortcut": None if w_z is None else options.shortcut}


def _call_unit(options: UnitOptions, inputs: UnitInputs, results: UnitResults) -> None:
    lent = UnitInputs(*map(lend, inputs))
    bn = convgrad.BatchNorm(scale=lent.scale, bias=lent.bias, mean=lent.running_mean, var=lent.running_var)
    bn_z = convgrad.BatchNorm(scale=lent.scale_z, bias=lent.bias_z, mean=lent.running_mean_z, var=lent.running_var_z)
    keywords = _keywords(options, lent.w_z, bn_z)
    keywords.update(eps=options.norm.eps, momentum=1 - options.norm.momentum)
    state = _lend_state(results) or None
    with where_torch_runs(inputs.x):
        convgrad.resnet_unit(x=lent.x, w=lent.w, bn=bn, z=lent.z, out=lend(results.y), state=state, **keywords)


def _call_unit_grad(options: UnitOptions, inputs: UnitGradInputs, gradients: UnitGradients) -> None:
    bn = convgrad.BatchNorm(scale=lend(inputs.scale), bias=lend(inputs.bias), mean=None, var=None)
    bn_z = convgrad.BatchNorm(scale=lend(inputs.scale_z), bias=lend(inputs.bias_z), mean=None, var=None)
    keywords, z = _keywords(options, lend(inputs.w_z), bn_z), lend(inputs.z)
    if z is None and gradients.dz is not None:  # it was not saved, and its shape says that one was added
        z = inputs.dy.shape
    results = lend_gradients({name.removeprefix("d"): tensor for name, tensor in gradients._asdict().items()})
    with where_torch_runs(inputs.dy):
        state = _lend_state(inputs)
        saved = convgrad.resnet_unit_saved(x=lend(inputs.x), w=lend(inputs.w), bn=bn, state=state, z=z, **keywords)
        convgrad.resnet_unit_grad(saved, lend(inputs.dy), **results)


def _keywords(options: UnitOptions, w_z: Any, bn_z: convgrad.BatchNorm) -> dict[str, Any]:
    norm, main = options.norm, options.main
    shortcut = None if w_z is None else convgrad.Shortcut(w_z, bn_z, **options.shortcut.geometry())
    choices = {"mode": norm.mode, "act": norm.act, "slope": norm.slope, "algorithm": main.algorithm}
    return main.geometry() | choices | {"shortcut": shortcut}


def _lend_state(record: UnitResults | UnitGradInputs) -> dict[str, Any]:
    return {name: lend(tensor) for name in _STATE if (tensor := getattr(record, name)) is not None}
