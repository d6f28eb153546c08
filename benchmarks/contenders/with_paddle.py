"""PaddlePaddle in eager mode."""

from collections.abc import Callable, Sequence
from typing import Any

import paddle
from paddle.nn import functional

from benchmarks.contenders import EPSILON, MOMENTUM
from benchmarks.contenders.taps import tap_indices
from benchmarks.measure.suite import TimedCall
from benchmarks.workloads.layers import Columns, Conv, Prelu, Slice, Unit
from benchmarks.workloads.operands import Operands
from benchmarks.workloads.problems import Problem

Tensor = Any
KERNELS: Any = paddle._C_ops  # the gradient kernels with no autograd around them


def start(threads: int) -> None:
    paddle.set_device("cpu")
    paddle.base.core.set_num_threads(threads)


def _tensors(operands: Operands, trained: Sequence[str] = ()) -> dict[str, Tensor]:
    return {name: paddle.to_tensor(array, stop_gradient=name not in trained) for name, array in operands.items()}


def _timed(run: Callable[[], Sequence[Tensor]]) -> TimedCall:
    return TimedCall(run, lambda results: [result.numpy() for result in results])


def _backward(y: Tensor, t: dict[str, Tensor], names: Sequence[str]) -> TimedCall:
    inputs = [t[name] for name in names]
    return _timed(lambda: paddle.grad(y, inputs, t["dy"], retain_graph=True))


def _data_format(problem: Problem, rank: int) -> str:
    space = ("L", "HW", "DHW")[rank - 1]
    return f"N{space}C" if problem.channels_last else f"NC{space}"


def _convolve(problem: Problem, layer: Conv, t: dict[str, Tensor]) -> Tensor:
    convolve = (functional.conv1d, functional.conv2d, functional.conv3d)[layer.rank - 1]
    geometry = {"stride": list(layer.strides), "padding": list(layer.paddings), "dilation": list(layer.dilations)}
    return convolve(t["x"], t["w"], groups=layer.groups, data_format=_data_format(problem, layer.rank), **geometry)


def conv(problem: Problem, layer: Conv, operands: Operands) -> TimedCall:
    t = _tensors(operands)
    return _timed(lambda: [_convolve(problem, layer, t)])


def conv_grad(problem: Problem, layer: Conv, operands: Operands) -> TimedCall:
    if layer.rank == 1:  # no kernel of its own
        t = _tensors(operands, ("x", "w"))
        return _backward(_convolve(problem, layer, t), t, ("x", "w"))
    t, data_format = _tensors(operands), _data_format(problem, layer.rank)
    shared = (t["x"], t["w"], t["dy"], layer.strides, layer.paddings, "EXPLICIT")
    if layer.rank == 2:
        return _timed(lambda: KERNELS.conv2d_grad(*shared, layer.dilations, layer.groups, data_format))
    return _timed(lambda: KERNELS.conv3d_grad(*shared, layer.groups, layer.dilations, data_format))


def resnet_unit(problem: Problem, layer: Unit, operands: Operands) -> TimedCall:
    """Paddle's own fused unit has no CPU kernel."""
    names = [name for name in ("x", "w", "scale", "bias", "z") if name in operands]
    t = _tensors(operands, names)
    bn = (paddle.zeros(layer.w[:1]), paddle.ones(layer.w[:1]), t["scale"], t["bias"])
    data_format = _data_format(problem, layer.rank)
    options: dict[str, Any] = {"momentum": MOMENTUM, "epsilon": EPSILON, "data_format": data_format}

    def unit() -> Tensor:
        y = functional.batch_norm(_convolve(problem, layer, t), *bn, training=True, **options)
        return functional.relu_(y.add_(t["z"]) if layer.residual else y)

    return _timed(lambda: [unit()]) if problem.operation == "resnet_unit" else _backward(unit(), t, names)


resnet_unit_grad = resnet_unit


def vol2col(problem: Problem, layer: Columns, operands: Operands) -> TimedCall:
    vol = _tensors(operands)["x"]

    def run() -> list[Tensor]:
        windows = vol.transpose([3, 0, 1, 2]).contiguous() if problem.channels_last else vol
        if layer.padding:
            windows = functional.pad(windows[None], [layer.padding] * 6, data_format="NCDHW")[0]
        for axis in (1, 2, 3):
            windows = windows.unfold(axis, layer.kernel, layer.stride)
        return [windows.transpose([0, 4, 5, 6, 1, 2, 3]).contiguous()]

    return _timed(run)


def col2vol(problem: Problem, layer: Columns, operands: Operands) -> TimedCall:
    # Paddle cannot slice seven axes, so the taps share one.
    col = paddle.to_tensor(operands["col"].reshape(layer.x[0], -1, *layer.col[4:]))
    taps = [(cells, col[:, tap][(slice(None), *at[4:])]) for tap, (cells, at) in enumerate(tap_indices(layer))]

    def run() -> list[Tensor]:
        vol: Tensor = paddle.zeros(layer.x, col.dtype)
        for cells, values in taps:
            vol[cells].add_(values)
        return [vol.transpose([1, 2, 3, 0]).contiguous() if problem.channels_last else vol]

    return _timed(run)


def prelu_grad(problem: Problem, layer: Prelu, operands: Operands) -> TimedCall:
    t, data_format = _tensors(operands), _data_format(problem, 2)  # the kernel has the 2-D names for every rank
    return _timed(lambda: KERNELS.prelu_grad(t["x"], t["alpha"], t["dy"], data_format, "channel"))


def slice_grad(problem: Problem, layer: Slice, operands: Operands) -> TimedCall:
    dy, margins = _tensors(operands)["dy"], [side for pair in layer.margins for side in pair]
    return _timed(lambda: [functional.pad(dy, margins)])


def slice_grad_by_assignment(problem: Problem, layer: Slice, operands: Operands) -> TimedCall:
    dy = _tensors(operands)["dy"]

    def assign() -> list[Tensor]:
        dx = paddle.zeros(layer.x, dy.dtype)
        dx[layer.index] = dy
        return [dx]

    return _timed(assign)
