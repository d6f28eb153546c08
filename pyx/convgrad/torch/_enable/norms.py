"""Planners for PyTorch's batch and group norm operators. Each has the parameters of its operator."""

import math
from collections.abc import Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from convgrad._adapter.fallback import Unsupported
from convgrad.torch._enable.kernels import as_aten_kernel, wanted_by
from convgrad.torch._ops.norm_steps import NormOptions, new_statistic
from convgrad.torch._ops.normalize import (
    NormalizeGradInputs,
    NormalizeGradOptions,
    NormalizeInputs,
    NormalizeOptions,
    normalize,
    normalize_grad,
)
from convgrad.torch._ops.operator import Plan
from convgrad.torch._planning.cache import Run
from convgrad.torch._planning.checks import expect_floats, expect_positive_eps, has_channels_last
from convgrad.torch._planning.thresholds import expect_faster_norm
from convgrad.torch._tensors import sum_type

Vector: TypeAlias = Tensor | None

_RESULTS = ("y", "mean", "invstd")


def plan_batch_norm(
    x: Tensor,
    scale: Vector,
    bias: Vector,
    running_mean: Vector,
    running_var: Vector,
    training: bool,
    momentum: float,
    eps: float,
) -> Run:
    expect_positive_eps(eps)
    norm = NormOptions("train" if training else "infer", eps=eps, momentum=momentum)
    options = _read_options(x, norm, groups=0, vectors=[scale, bias, running_mean, running_var])
    inputs = NormalizeInputs(x=x, scale=scale, bias=bias, running_mean=running_mean, running_var=running_var)
    like = normalize.new_results(inputs, options)
    if not training:  # PyTorch still returns statistics, but empty ones
        like = like._replace(mean=new_statistic(x, [0]), invstd=new_statistic(x, [0]))
    plan = Plan(normalize, inputs, options, like=like)
    return as_aten_kernel(plan, takes=["x", "scale", "bias", "running_mean", "running_var"], returns=_RESULTS)


def plan_group_norm(
    x: Tensor, scale: Vector, bias: Vector, batch: int, channels: int, pixels: int, groups: int, eps: float
) -> Run:
    expect_positive_eps(eps)
    _expect_grouping(x, batch, channels, pixels, groups)
    options = _read_options(x, NormOptions("train", eps=eps), groups=groups, vectors=[scale, bias])
    plan = Plan(normalize, NormalizeInputs(x=x, scale=scale, bias=bias), options)
    return as_aten_kernel(plan, takes=["x", "scale", "bias"], returns=_RESULTS)


def plan_batch_norm_backward(
    dy: Tensor,
    x: Tensor,
    scale: Vector,
    running_mean: Vector,
    running_var: Vector,
    mean: Vector,
    invstd: Vector,
    training: bool,
    eps: float,
    output_mask: Sequence[bool],
) -> Run:
    expect_positive_eps(eps)
    statistics = [mean, invstd] if training else [running_mean, running_var]
    if any(vector is None for vector in statistics):
        raise Unsupported("it has no statistics")
    norm, vectors = NormOptions("train" if training else "frozen"), [scale, running_mean, running_var, *statistics]
    options = _read_options(x, norm, groups=0, vectors=vectors, backward=True)
    if training:
        inputs = NormalizeGradInputs(dy=dy, x=x, scale=scale, mean=mean, invstd=invstd)
        return _plan_gradients(inputs, options, output_mask, takes=["dy", "x", "scale", None, None, "mean", "invstd"])
    inputs = NormalizeGradInputs(dy=dy, x=x, scale=scale, mean=running_mean, invstd=running_var)
    run = _plan_gradients(inputs, options, output_mask, takes=["dy", "x", "scale", "mean", "invstd"])
    return lambda dy, x, scale, mean, var, *_unused: run(dy, x, scale, mean, torch.rsqrt(var + eps))


def plan_group_norm_backward(
    dy: Tensor,
    x: Tensor,
    mean: Tensor,
    invstd: Tensor,
    scale: Vector,
    batch: int,
    channels: int,
    pixels: int,
    groups: int,
    output_mask: Sequence[bool],
) -> Run:
    _expect_grouping(x, batch, channels, pixels, groups)
    options = _read_options(x, NormOptions("train"), groups=groups, vectors=[scale, mean, invstd], backward=True)
    inputs = NormalizeGradInputs(dy=dy, x=x, scale=scale, mean=mean, invstd=invstd)
    return _plan_gradients(inputs, options, output_mask, takes=["dy", "x", "mean", "invstd", "scale"])


def _read_options(
    x: Tensor, norm: NormOptions, *, groups: int, vectors: Sequence[Vector], backward: bool = False
) -> NormalizeOptions:
    expect_floats(x)
    types = {vector.dtype for vector in vectors if vector is not None} or {x.dtype}
    if types != {sum_type(x)}:
        raise Unsupported("PyTorch keeps its statistics in 16 bits, or refuses its types")
    channels_last = has_channels_last(x.shape, x.stride())
    expect_faster_norm(x.shape, groups, channels_last, backward=backward)
    return NormalizeOptions(norm, groups=groups, channels_last=channels_last)


def _expect_grouping(x: Tensor, batch: int, channels: int, pixels: int, groups: int) -> None:
    if groups < 1 or (batch, channels, pixels) != (*x.shape[:2], math.prod(x.shape[2:])):
        raise Unsupported("its sizes are not those of its input")


def _plan_gradients(
    inputs: NormalizeGradInputs, options: NormalizeOptions, output_mask: Sequence[bool], takes: Sequence[str | None]
) -> Run:
    plan = Plan(normalize_grad, inputs, NormalizeGradOptions(wanted_by(output_mask, ["x", "scale", "bias"]), options))
    return as_aten_kernel(plan, takes=takes, returns=["dx", "dscale", "dbias"])
