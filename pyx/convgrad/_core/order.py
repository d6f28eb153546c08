"""Memory order, for the facade and the GPU. An order names the axes from the slowest in memory to the fastest."""

from collections.abc import Iterable, Sequence


def moving_axes(shape: Sequence[int], strides: Sequence[int]) -> list[int]:
    """Slowest first. An axis of length 1 or stride 0 says nothing about the order."""
    moving = [axis for axis, stride in enumerate(strides) if stride and shape[axis] > 1]
    return sorted(moving, key=lambda axis: -abs(strides[axis]))


def order_of(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
    """That of the axes that move; each of the others keeps its place."""
    moving = moving_axes(shape, strides)
    slowest_first = iter(moving)
    return tuple([next(slowest_first) if axis in moving else axis for axis in range(len(shape))])


def dense_steps(shape: Sequence[int], order: Iterable[int] | None = None) -> tuple[int, ...]:
    """In elements, and by default in C order."""
    slowest_first = range(len(shape)) if order is None else list(order)
    steps, step = [0] * len(shape), 1
    for axis in reversed(slowest_first):
        steps[axis] = step
        step *= shape[axis]
    return tuple(steps)
