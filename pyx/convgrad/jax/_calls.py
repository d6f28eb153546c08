"""Turns ``lax.conv_general_dilated`` into one call of the C table. Strides do the work wherever they can.

With a group g left out, and `left` spread by `spread` with zeros between its cells, XLA's convolution is

    result[n, o, p] = the sum over c and t of  left[n, c, p * stride - before + t * dilation] * right[o, c, t]

| It is             | When                   | Because                                                 |
| `conv`            | nothing else applies   |                                                         |
| `conv_transpose`  | `left` is spread       | that is its stride, with the taps reversed              |
| `conv_grad`'s dw  | c is outside n         | c is then a batch, `right` is dy, and the result a filter |

The two operands can also change places, which reverses the result.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jax import lax

from convgrad._adapter.fallback import Unsupported
from convgrad._algorithms import ALGORITHMS
from convgrad.jax._views import FIRST, SECOND, Ints, View

TARGET = "convgrad_convolution"

_OPERATIONS = ("conv", "conv_transpose", "conv_grad")  # in the handler's order
_LONGEST_OPTION = 2**31 - 1
_SWAP_GAIN = 4  # times fewer products
_LARGEST_FILTER = 64  # times the pixels of its dy


class Problem(NamedTuple):
    left: View
    right: View
    result: View
    stride: Ints
    spread: Ints
    dilation: Ints
    before: Ints
    is_swapped: bool = False

    @classmethod
    def read(cls, shapes: tuple[Ints, Ints, Ints], parameters: dict[str, Any]) -> Self:
        specs, batch_groups = parameters["dimension_numbers"], parameters["batch_group_count"]
        groups = batch_groups * parameters["feature_group_count"]
        splits = FIRST if batch_groups > 1 else SECOND, FIRST, SECOND
        left, right, result = (View.of(*each, groups) for each in zip(shapes, specs, splits, strict=True))
        steps = [list(map(int, parameters[name])) for name in ("window_strides", "lhs_dilation", "rhs_dilation")]
        return cls(left, right, result, steps[0], steps[1], steps[2], [int(low) for low, _ in parameters["padding"]])

    def swapped(self) -> Self:
        ends = zip(self.result.size, self.stride, self.before, strict=True)
        before = [(length - 1) * step - cells for length, step, cells in ends]
        result = self.result.swapped().reversed()
        return type(self)(self.right, self.left, result, self.stride, self.dilation, self.spread, before, True)

    @property
    def sums_a_batch(self) -> bool:
        pixels, outputs = math.prod(self.right.size), math.prod(self.result.size)
        return self.left.places[SECOND] < self.left.places[FIRST] and outputs <= _LARGEST_FILTER * pixels


class Lowering(NamedTuple):
    """`apply` takes JAX's two operands, and returns the result's elements in their order."""

    operation: str
    apply: Callable[[Any, Any], Any]


def plan_call(problem: Problem, algorithm: str) -> Lowering:
    cells, taps, outputs = (math.prod(view.size) for view in problem[:3])
    # A second derivative has a filter on the left, and an image on the right.
    if min(taps, outputs) > _SWAP_GAIN * cells or (
        problem.sums_a_batch and max(problem.spread) > 1 == max(problem.dilation)
    ):
        problem = problem.swapped()
    call = _plan_transposed(problem, algorithm) if max(problem.spread) > 1 else _plan_plain(problem, algorithm)
    return Lowering(call.operation, lambda left, right: call.apply(right, left)) if problem.is_swapped else call


def _plan_plain(problem: Problem, algorithm: str) -> Lowering:
    starts, size, before, after = [], [], [], []
    for axis, length in enumerate(problem.left.size):
        reach = (problem.result.size[axis] - 1) * problem.stride[axis] + 1
        end = reach + (problem.right.size[axis] - 1) * problem.dilation[axis] - problem.before[axis]
        starts.append(max(-problem.before[axis], 0))
        size.append(min(end, length) - starts[-1])
        before.append(max(problem.before[axis], 0))
        after.append(max(end - length, 0))
    if min(size) < 1:
        raise Unsupported("it reads nothing but padding")
    if problem.sums_a_batch:
        views = problem.left.swapped(), problem.right.swapped(), problem.result.swapped()
        window = problem.dilation, problem.stride, before, after
        return _plan("conv_grad", views, (SECOND, SECOND, FIRST), window, algorithm, starts, size)
    window = problem.stride, problem.dilation, before, after
    return _plan("conv", problem[:3], (SECOND, FIRST, SECOND), window, algorithm, starts, size)


def _plan_transposed(problem: Problem, algorithm: str) -> Lowering:
    """XLA adds any border that no cell reaches, and takes every stride-th output."""
    size, before, after, borders = [], [], [], []
    for axis, length in enumerate(problem.left.size):
        spread, halo = problem.spread[axis], (problem.right.size[axis] - 1) * problem.dilation[axis]
        whole, first = (problem.result.size[axis] - 1) * problem.stride[axis] + 1, max(problem.before[axis] - halo, 0)
        before.append(max(halo - problem.before[axis], 0))
        reached = (length - 1) * spread + halo + 1 - before[-1]
        size.append(min(whole - first, reached + spread - 1))
        after.append(max(reached - size[-1], 0))
        borders.append((first, whole - first - size[-1]))
        if min(reached, size[-1]) < 1:
            raise Unsupported("it reads nothing but padding")
    core = problem.result.resized(size)
    views = problem.left, problem.right.swapped().reversed(), core
    window = problem.spread, problem.dilation, before, after
    call = _plan("conv_transpose", views, (SECOND, FIRST, SECOND), window, algorithm)
    if core == problem.result and max(problem.stride) == 1 and not any(map(any, borders)):
        return call
    padding, steps = [(0, 0, 0)] * len(core.places), [1] * len(core.places)
    for place, (first, last), step in zip(core.places[3:], borders, problem.stride, strict=True):
        padding[place], steps[place] = (last, first, 0) if core.flipped else (first, last, 0), step

    def apply(left: Any, right: Any) -> Any:
        padded = lax.pad(lax.reshape(call.apply(left, right), core.stored), np.zeros((), left.dtype), padding)
        return lax.slice(padded, [0] * padded.ndim, padded.shape, steps)

    return Lowering(call.operation, apply)


def _plan(
    operation: str,
    views: tuple[View, View, View],
    channels: Ints,
    window: tuple[Ints, Ints, Ints, Ints],
    algorithm: str,
    starts: Ints | None = None,
    size: Ints | None = None,
) -> Lowering:
    """`channels` names the axis of each view that holds the groups, and `starts` and `size` crop the first."""
    if max(map(max, window)) > _LONGEST_OPTION:
        raise Unsupported("a stride, dilation or padding is 2^31 or more")
    first, second, result = (view.joinable(axis) for view, axis in zip(views, channels, strict=True))
    words = [_OPERATIONS.index(operation), ALGORITHMS[algorithm], first.shape[0], 2 + len(first.size)]
    words += [cells for option in window for cells in (*option, 0, 0)[:3]]
    words += first.words(channels[0], starts, size) + second.words(channels[1]) + result.words(channels[2])

    def apply(left: Any, right: Any) -> Any:
        operands = views[0].moved_to(first, left), views[1].moved_to(second, right)
        call = jax.ffi.ffi_call(TARGET, jax.ShapeDtypeStruct(result.stored, left.dtype))
        return result.moved_to(views[2], call(*operands, plan=np.array(words, np.int64)))

    return Lowering(operation, apply)
