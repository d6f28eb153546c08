"""JAX under jit, compiled ahead of the timing. Filters are kept as [*kernel, C_in / groups, C_out], as XLA likes."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks.contenders import EPSILON, MOMENTUM
from benchmarks.measure.suite import TimedCall
from benchmarks.workloads.layers import Columns, Conv, Prelu, Slice, Unit
from benchmarks.workloads.operands import Array, Operands
from benchmarks.workloads.problems import Problem


def start(threads: int) -> None:
    """XLA has no thread setting: it sizes its pool by the cores that the process is pinned to."""
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_cpu_enable_async_dispatch", False)


def _arrays(operands: Operands) -> dict[str, jax.Array]:
    def native(name: str, array: Array) -> Array:
        return np.ascontiguousarray(np.moveaxis(array, (0, 1), (-1, -2))) if name == "w" else array

    return {name: jax.device_put(native(name, array)) for name, array in operands.items()}


def _timed(function: Callable[..., Sequence[Any]], arguments: Sequence[Any], names: Sequence[str]) -> TimedCall:
    compiled = jax.jit(function).lower(*arguments).compile()

    def export(results: Sequence[Any]) -> list[Array]:
        named = ((name, np.asarray(result)) for name, result in zip(names, results, strict=False))
        return [np.moveaxis(array, (-1, -2), (0, 1)) if name == "w" else array for name, array in named]

    return TimedCall(lambda: jax.block_until_ready(compiled(*arguments)), export)


def _convolve(problem: Problem, layer: Conv, x: jax.Array, w: jax.Array) -> jax.Array:
    space = "DHW"[-layer.rank :]
    image = f"N{space}C" if problem.channels_last else f"NC{space}"
    return lax.conv_general_dilated(
        x,
        w,
        layer.strides,
        [(side, side) for side in layer.paddings],
        rhs_dilation=layer.dilations,
        dimension_numbers=(image, f"{space}IO", image),
        feature_group_count=layer.groups,
    )


def _other_axes(problem: Problem, rank: int) -> tuple[int, ...]:
    return tuple(range(rank - 1)) if problem.channels_last else (0, *range(2, rank))


def conv(problem: Problem, layer: Conv, operands: Operands) -> TimedCall:
    a = _arrays(operands)
    return _timed(lambda x, w: [_convolve(problem, layer, x, w)], (a["x"], a["w"]), "y")


def conv_grad(problem: Problem, layer: Conv, operands: Operands) -> TimedCall:
    def backward(x: jax.Array, w: jax.Array, dy: jax.Array) -> Any:
        return jax.vjp(lambda x, w: _convolve(problem, layer, x, w), x, w)[1](dy)  # jit drops the unused forward pass

    a = _arrays(operands)
    return _timed(backward, (a["x"], a["w"], a["dy"]), ("x", "w"))


def resnet_unit(problem: Problem, layer: Unit, operands: Operands) -> TimedCall:
    a, axes = _arrays(operands), _other_axes(problem, len(layer.x))
    names = [name for name in ("x", "w", "scale", "bias", "z") if name in a]

    def unit(x: jax.Array, w: jax.Array, scale: jax.Array, bias: jax.Array, z: jax.Array | None = None) -> Any:
        c = _convolve(problem, layer, x, w)
        mean, var = c.mean(axes, keepdims=True), c.var(axes, keepdims=True)
        y = (c - mean) * (lax.rsqrt(var + EPSILON) * jnp.expand_dims(scale, axes)) + jnp.expand_dims(bias, axes)
        return jax.nn.relu(y if z is None else y + z), jnp.stack([mean.ravel(), var.ravel()])

    def forward(running: jax.Array, *inputs: jax.Array) -> Any:
        y, pullback, statistics = jax.vjp(unit, *inputs, has_aux=True)
        return y, pullback, MOMENTUM * running + (1 - MOMENTUM) * statistics

    arguments = [jnp.ones((2, layer.w[0]), a["x"].dtype), *(a[name] for name in names)]
    forward_pass = _timed(forward, arguments, "y")
    if problem.operation == "resnet_unit":
        return forward_pass
    return _timed(lambda pullback, dy: pullback(dy), (forward_pass.run()[1], a["dy"]), names)


resnet_unit_grad = resnet_unit


def _columns(problem: Problem, layer: Columns, vol: jax.Array) -> jax.Array:
    """JAX has no strided views. Slicing one axis at a time keeps the program small, and XLA fuses the steps."""
    col = jnp.pad(jnp.moveaxis(vol, -1 if problem.channels_last else 0, 0), [(0, 0)] + [(layer.padding,) * 2] * 3)
    for axis in (-1, -2, -3):
        span = (layer.col[axis] - 1) * layer.stride + 1
        taps = [lax.slice_in_dim(col, tap, tap + span, layer.stride, col.ndim + axis) for tap in range(layer.kernel)]
        col = jnp.stack(taps, axis=1)
    return col


def vol2col(problem: Problem, layer: Columns, operands: Operands) -> TimedCall:
    return _timed(lambda vol: [_columns(problem, layer, vol)], [jax.device_put(operands["x"])], ["col"])


def col2vol(problem: Problem, layer: Columns, operands: Operands) -> TimedCall:
    col = jax.device_put(operands["col"])
    vol = jnp.zeros((*layer.x[1:], layer.x[0]) if problem.channels_last else layer.x, col.dtype)
    return _timed(jax.linear_transpose(lambda vol: _columns(problem, layer, vol), vol), [col], "x")


def prelu_grad(problem: Problem, layer: Prelu, operands: Operands) -> TimedCall:
    a, axes = _arrays(operands), _other_axes(problem, len(layer.x))

    def backward(x: jax.Array, alpha: jax.Array, dy: jax.Array) -> list[jax.Array]:
        return [jnp.where(x > 0, dy, jnp.expand_dims(alpha, axes) * dy), jnp.where(x > 0, 0, x * dy).sum(axes)]

    return _timed(backward, (a["x"], a["alpha"], a["dy"]), ("x", "alpha"))


def slice_grad(problem: Problem, layer: Slice, operands: Operands) -> TimedCall:
    return _timed(lambda dy: [jnp.pad(dy, layer.margins)], [jax.device_put(operands["dy"])], "x")


def slice_grad_by_assignment(problem: Problem, layer: Slice, operands: Operands) -> TimedCall:
    dy = jax.device_put(operands["dy"])
    return _timed(lambda dy: [jnp.zeros(layer.x, dy.dtype).at[layer.index].set(dy)], [dy], "x")
