"""JAX under jit, compiled ahead of the timing. Filters are kept as [*kernel, C_in / groups, C_out], as XLA likes."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks.contenders import EPSILON, MOMENTUM, Form, Forms
from benchmarks.workloads.layers import Columns, Conv, Prelu, Slice, Unit
from benchmarks.workloads.operands import Array, Operands
from benchmarks.workloads.problems import Case


def start(threads: int) -> str:
    """XLA has no thread setting: it sizes its pool by the cores that the process is pinned to."""
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    return str(jax.__version__)


def _arrays(operands: Operands) -> dict[str, jax.Array]:
    def native(name: str, array: Array) -> Array:
        return np.ascontiguousarray(np.moveaxis(array, (0, 1), (-1, -2))) if name == "w" else array

    return {name: jax.device_put(native(name, array)) for name, array in operands.items()}


def _form(function: Callable[..., Sequence[Any]], arguments: Sequence[Any], names: Sequence[str]) -> Form:
    compiled = jax.jit(function).lower(*arguments).compile()

    def export(results: Sequence[Any]) -> list[Array]:
        named = ((name, np.asarray(result)) for name, result in zip(names, results, strict=False))
        return [np.moveaxis(array, (-1, -2), (0, 1)) if name == "w" else array for name, array in named]

    return Form(lambda: jax.block_until_ready(compiled(*arguments)), export)


def _convolve(case: Case, layer: Conv, x: jax.Array, w: jax.Array) -> jax.Array:
    space = "DHW"[-layer.rank :]
    image = f"N{space}C" if case.channels_last else f"NC{space}"
    return lax.conv_general_dilated(
        x,
        w,
        layer.strides,
        [(side, side) for side in layer.paddings],
        rhs_dilation=layer.dilations,
        dimension_numbers=(image, f"{space}IO", image),
        feature_group_count=layer.groups,
    )


def _other_axes(case: Case, rank: int) -> tuple[int, ...]:
    return tuple(range(rank - 1)) if case.channels_last else (0, *range(2, rank))


def conv(case: Case, layer: Conv, operands: Operands) -> Forms:
    a = _arrays(operands)
    return {"jit": _form(lambda x, w: [_convolve(case, layer, x, w)], (a["x"], a["w"]), "y")}


def conv_grad(case: Case, layer: Conv, operands: Operands) -> Forms:
    def backward(x: jax.Array, w: jax.Array, dy: jax.Array) -> Any:
        return jax.vjp(lambda x, w: _convolve(case, layer, x, w), x, w)[1](dy)  # jit drops the unused forward pass

    a = _arrays(operands)
    return {"jit": _form(backward, (a["x"], a["w"], a["dy"]), ("x", "w"))}


def resnet_unit(case: Case, layer: Unit, operands: Operands) -> Forms:
    a, axes = _arrays(operands), _other_axes(case, len(layer.x))
    names = [name for name in ("x", "w", "scale", "bias", "z") if name in a]

    def unit(x: jax.Array, w: jax.Array, scale: jax.Array, bias: jax.Array, z: jax.Array | None = None) -> Any:
        c = _convolve(case, layer, x, w)
        mean, var = c.mean(axes, keepdims=True), c.var(axes, keepdims=True)
        y = (c - mean) * (lax.rsqrt(var + EPSILON) * jnp.expand_dims(scale, axes)) + jnp.expand_dims(bias, axes)
        return jax.nn.relu(y if z is None else y + z), jnp.stack([mean.ravel(), var.ravel()])

    def forward(running: jax.Array, *inputs: jax.Array) -> Any:
        y, pullback, statistics = jax.vjp(unit, *inputs, has_aux=True)
        return y, pullback, MOMENTUM * running + (1 - MOMENTUM) * statistics

    arguments = [jnp.ones((2, layer.w[0]), a["x"].dtype), *(a[name] for name in names)]
    form = _form(forward, arguments, "y")
    if case.operation == "resnet_unit":
        return {"jit": form}
    return {"jit": _form(lambda pullback, dy: pullback(dy), (form.run()[1], a["dy"]), names)}


resnet_unit_grad = resnet_unit


def _columns(case: Case, layer: Columns, vol: jax.Array) -> jax.Array:
    """JAX has no strided views. Slicing one axis at a time keeps the program small, and XLA fuses the steps."""
    col = jnp.pad(jnp.moveaxis(vol, -1 if case.channels_last else 0, 0), [(0, 0)] + [(layer.padding,) * 2] * 3)
    for axis in (-1, -2, -3):
        span = (layer.col[axis] - 1) * layer.stride + 1
        taps = [lax.slice_in_dim(col, tap, tap + span, layer.stride, col.ndim + axis) for tap in range(layer.kernel)]
        col = jnp.stack(taps, axis=1)
    return col


def vol2col(case: Case, layer: Columns, operands: Operands) -> Forms:
    return {"jit": _form(lambda vol: [_columns(case, layer, vol)], [jax.device_put(operands["x"])], ["col"])}


def col2vol(case: Case, layer: Columns, operands: Operands) -> Forms:
    col = jax.device_put(operands["col"])
    vol = jnp.zeros((*layer.x[1:], layer.x[0]) if case.channels_last else layer.x, col.dtype)
    return {"jit": _form(jax.linear_transpose(lambda vol: _columns(case, layer, vol), vol), [col], "x")}


def prelu_grad(case: Case, layer: Prelu, operands: Operands) -> Forms:
    a, axes = _arrays(operands), _other_axes(case, len(layer.x))

    def backward(x: jax.Array, alpha: jax.Array, dy: jax.Array) -> list[jax.Array]:
        return [jnp.where(x > 0, dy, jnp.expand_dims(alpha, axes) * dy), jnp.where(x > 0, 0, x * dy).sum(axes)]

    return {"jit": _form(backward, (a["x"], a["alpha"], a["dy"]), ("x", "alpha"))}


def slice_grad(case: Case, layer: Slice, operands: Operands) -> Forms:
    dy = jax.device_put(operands["dy"])
    return {
        "pad": _form(lambda dy: [jnp.pad(dy, layer.margins)], [dy], "x"),
        "zeros and assignment": _form(lambda dy: [jnp.zeros(layer.x, dy.dtype).at[layer.index].set(dy)], [dy], "x"),
    }
