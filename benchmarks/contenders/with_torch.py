"""Eager PyTorch. Channels-last images and filters are in its channels-last memory format."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.contenders import EPSILON, MOMENTUM
from benchmarks.contenders.taps import tap_indices
from benchmarks.measure.suite import TimedCall
from benchmarks.workloads.layers import Columns, Conv, Prelu, Slice, Unit
from benchmarks.workloads.operands import Array, Operands
from benchmarks.workloads.problems import Problem

Transform = Callable[[Callable[..., Tensor]], Callable[..., Tensor]]


def start(threads: int) -> None:
    torch.set_num_threads(threads)


def _tensor(array: Array | Tensor) -> Tensor:
    if isinstance(array, np.ndarray) and array.dtype.name == "bfloat16":
        return torch.as_tensor(array.view(np.int16)).view(torch.bfloat16)
    return torch.as_tensor(array)


def _array(tensor: Tensor) -> Any:
    tensor = tensor.detach()
    return tensor if tensor.is_cuda else np.asarray(tensor.float() if tensor.dtype == torch.bfloat16 else tensor)


def _tensors(problem: Problem, operands: Operands) -> dict[str, Tensor]:
    tensors = {name: _tensor(array) for name, array in operands.items()}
    if problem.channels_last:
        tensors |= {name: tensors[name].movedim(-1, 1) for name in tensors.keys() & {"x", "z", "dy"}}
        if "w" in tensors:
            tensors["w"] = tensors["w"].movedim(1, -1).contiguous().movedim(-1, 1)
    return tensors


def _timed(problem: Problem, run: Callable[[], Sequence[Tensor]], names: Sequence[str]) -> TimedCall:
    def export(results: Sequence[Tensor]) -> list[Array]:
        return [
            _array(result.movedim(1, -1) if problem.channels_last and name in ("x", "y", "z") else result)
            for name, result in zip(names, results, strict=False)
        ]

    return TimedCall(run, export)


def _plain(run: Callable[[], Tensor]) -> TimedCall:
    return TimedCall(run, lambda result: [_array(result)])


def _geometry(layer: Conv) -> tuple[Any, ...]:
    return layer.strides, layer.paddings, layer.dilations, False, (0,) * layer.rank, layer.groups


def conv(problem: Problem, layer: Conv, operands: Operands) -> TimedCall:
    t, geometry = _tensors(problem, operands), _geometry(layer)
    return _timed(problem, lambda: [torch.convolution(t["x"], t["w"], None, *geometry)], "y")


def conv_grad(problem: Problem, layer: Conv, operands: Operands) -> TimedCall:
    t, backward = _tensors(problem, operands), torch.ops.aten.convolution_backward.default
    arguments = (t["dy"], t["x"], t["w"], None, *_geometry(layer), (True, True, False))
    return _timed(problem, lambda: backward(*arguments), ("x", "w"))


def timed_unit(problem: Problem, layer: Unit, operands: Operands, transform: Transform) -> TimedCall:
    """The forward pass as it runs in training, or its backward pass alone."""
    t, geometry = _tensors(problem, operands), _geometry(layer)
    names = [name for name in ("x", "w", "scale", "bias", "z") if name in t]
    inputs = [t[name].requires_grad_() for name in names]
    mean, var = torch.zeros(layer.w[0]), torch.ones(layer.w[0])

    @transform
    def unit(x: Tensor, w: Tensor, scale: Tensor, bias: Tensor, z: Tensor | None = None) -> Tensor:
        y = torch.convolution(x, w, None, *geometry)
        y = functional.batch_norm(y, mean, var, scale, bias, training=True, momentum=1 - MOMENTUM, eps=EPSILON)
        return (y if z is None else y.add_(z)).relu_()

    y = unit(*inputs)
    if problem.operation == "resnet_unit":
        return _timed(problem, lambda: [unit(*inputs)], "y")

    def backward() -> Sequence[Tensor]:
        return tuple(torch.autograd.grad(y, inputs, t["dy"], retain_graph=True))

    backward()  # torch.compile builds the backward pass on first use
    return _timed(problem, backward, names)


def resnet_unit(problem: Problem, layer: Unit, operands: Operands) -> TimedCall:
    return timed_unit(problem, layer, operands, lambda unit: unit)


resnet_unit_grad = resnet_unit


def vol2col(problem: Problem, layer: Columns, operands: Operands) -> TimedCall:
    vol = _tensor(operands["x"]).movedim(-1 if problem.channels_last else 0, 0)

    def run() -> Tensor:
        windows = functional.pad(vol, (layer.padding,) * 6) if layer.padding else vol
        for axis in (1, 2, 3):
            windows = windows.unfold(axis, layer.kernel, layer.stride)
        return windows.permute(0, 4, 5, 6, 1, 2, 3).contiguous()

    return _plain(run)


def col2vol(problem: Problem, layer: Columns, operands: Operands) -> TimedCall:
    col = _tensor(operands["col"])
    taps = [(cells, col[positions]) for cells, positions in tap_indices(layer)]

    def run() -> Tensor:
        vol = col.new_zeros(layer.x)
        for cells, values in taps:
            vol[cells].add_(values)
        return vol.movedim(0, -1).contiguous() if problem.channels_last else vol

    return _plain(run)


def prelu_grad(problem: Problem, layer: Prelu, operands: Operands) -> TimedCall:
    t = _tensors(problem, operands)
    inputs = [t["x"].requires_grad_(), t["alpha"].requires_grad_()]
    y = functional.prelu(*inputs)
    return _timed(problem, lambda: torch.autograd.grad(y, inputs, t["dy"], retain_graph=True), ("x", "alpha"))


def normalize(problem: Problem, layer: Prelu, operands: Operands) -> TimedCall:
    t = _tensors(problem, operands)
    arguments = t["x"], torch.zeros_like(t["scale"]), torch.ones_like(t["scale"]), t["scale"], t["bias"]
    return _timed(problem, lambda: [functional.batch_norm(*arguments, training=True).relu_()], ("x",))


def slice_grad(problem: Problem, layer: Slice, operands: Operands) -> TimedCall:
    dy, margins = _tensor(operands["dy"]), [side for pair in reversed(layer.margins) for side in pair]
    return _plain(lambda: functional.pad(dy, margins))


def slice_grad_by_assignment(problem: Problem, layer: Slice, operands: Operands) -> TimedCall:
    dy, index = _tensor(operands["dy"]), layer.index

    def assign() -> Tensor:
        dx = dy.new_zeros(layer.x)
        dx[index] = dy
        return dx

    return _plain(assign)
