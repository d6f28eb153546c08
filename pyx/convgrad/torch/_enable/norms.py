"""Plans for PyTorch's batch and group norm operators."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from convgrad.torch import _bridge
from convgrad.torch._autograd import Gradients
from convgrad.torch._planning.cache import Ints, Left, Run, dense_strides, expect_floats, maker
from convgrad.torch._planning.thresholds import expect_norm_gain
from convgrad.torch._tensors import sum_type


def has_channels_last(shape: Ints, strides: Ints) -> bool:
    """For a dense tensor whose memory format is plain. PyTorch's norms give their results the same."""
    if not 2 <= len(shape) <= 5:
        raise Left("it has not 0 to 3 spatial axes")
    if tuple(strides) == dense_strides(shape):
        return False
    if len(shape) < 4 or tuple(strides) != dense_strides(shape, True) or 1 in (shape[1], math.prod(shape[2:])):
        raise Left("its strides are not plainly channels first or last")
    return True


def _read(x: Tensor, groups: int, *vectors: Tensor | None, backward: bool = False) -> bool:
    """Returns whether the channels are last."""
    expect_floats(x)
    types = {vector.dtype for vector in vectors if vector is not None} or {x.dtype}
    if types != {sum_type(x)}:
        raise Left("PyTorch keeps its statistics in 16 bits, or refuses its types")
    last = has_channels_last(x.shape, x.stride())
    expect_norm_gain(x.shape, groups, last, backward=backward)
    return last


def expect_positive(eps: float) -> None:
    """Without one, PyTorch's norms differ among themselves on equal values."""
    if not eps > 0:
        raise Left("its eps is not positive")


def _expect_grouping(x: Tensor, batch: int, channels: int, pixels: int, groups: int) -> None:
    if groups < 1 or (batch, channels, pixels) != (*x.shape[:2], math.prod(x.shape[2:])):
        raise Left("its sizes are not those of its input")


def plan_batch_norm(x: Tensor, *rest: Any) -> Run:
    *vectors, training, momentum, eps = rest
    expect_positive(eps)
    new_y = maker(x.shape, x.dtype, _read(x, 0, *vectors))
    new_statistic = maker((x.shape[1] if training else 0,), sum_type(x))
    call = _bridge.Call("normalize", groups=0, mode="train" if training else "infer", momentum=1 - momentum, eps=eps)

    def run(x: Tensor, scale: Any, bias: Any, running_mean: Any, running_var: Any, *_rest: object) -> Gradients:
        mean, invstd, y = new_statistic(), new_statistic(), new_y()
        call(x, scale, bias, None, running_mean, running_var, y, None, mean, invstd)
        return y, mean, invstd

    return run


def plan_group_norm(x: Tensor, scale: Tensor | None, bias: Tensor | None, *rest: Any) -> Run:
    *sizes, groups, eps = rest
    expect_positive(eps)
    _expect_grouping(x, *sizes, groups)  # type: ignore[call-arg]
    new_y = maker(x.shape, x.dtype, _read(x, groups, scale, bias))
    new_statistic = maker((len(x), groups), sum_type(x))
    call = _bridge.Call("normalize", groups=groups, eps=eps)

    def run(x: Tensor, scale: Tensor | None, bias: Tensor | None, *_rest: object) -> Gradients:
        mean, invstd, y = new_statistic(), new_statistic(), new_y()
        call(x, scale, bias, None, None, None, y, None, mean, invstd)
        return y, mean, invstd

    return run


def _plan_gradients(x: Tensor, last: bool, groups: int, mode: str, wanted: Sequence[bool]) -> Run:
    new_dx = maker(x.shape, x.dtype, last, wanted[0])
    new_dscale, new_dbias = (maker(x.shape[1:2], sum_type(x), wanted=each) for each in wanted[1:])
    call = _bridge.Call("normalize_grad", groups=groups, mode=mode)

    def run(dy: Tensor, x: Tensor, mean: Tensor, invstd: Tensor, scale: Tensor | None, *_rest: object) -> Gradients:
        dscale, dbias, dx = new_dscale(), new_dbias(), new_dx()
        call(x, scale, None, None, None, mean, invstd, dy, dx, dscale, dbias, None)
        return dx, dscale, dbias

    return run


def plan_batch_norm_backward(dy: Tensor, x: Tensor, scale: Tensor | None, *rest: Any) -> Run:
    running_mean, running_var, mean, invstd, training, eps, wanted = rest
    expect_positive(eps)
    if any(vector is None for vector in ((mean, invstd) if training else (running_mean, running_var))):
        raise Left("it has no statistics")
    last = _read(x, 0, scale, running_mean, running_var, *((mean, invstd) if training else ()), backward=True)
    gradients = _plan_gradients(x, last, 0, "train" if training else "frozen", wanted)

    def run(dy: Tensor, x: Tensor, scale: Tensor | None, *statistics: Any) -> Any:
        if training:
            return gradients(dy, x, *statistics[2:4], scale)
        return gradients(dy, x, statistics[0], torch.rsqrt(statistics[1] + eps), scale)

    return run


def plan_group_norm_backward(dy: Tensor, x: Tensor, mean: Tensor, invstd: Tensor, scale: Any, *rest: Any) -> Run:
    *sizes, groups, wanted = rest
    _expect_grouping(x, *sizes, groups)  # type: ignore[call-arg]
    return _plan_gradients(x, _read(x, groups, scale, mean, invstd, backward=True), groups, "train", wanted)
