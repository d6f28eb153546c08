"""A checked window, as _core/problem.pxd has it."""

from typing import NamedTuple


class WindowAxis(NamedTuple):
    """Output o reads input o * stride - before + tap * dilation."""

    input: int
    output: int
    kernel: int
    stride: int
    dilation: int
    before: int

    @property
    def reach(self) -> int:
        return self.input + self.before + self.output * self.stride + self.kernel * self.dilation


class Geometry(NamedTuple):
    groups: int
    axes: tuple[WindowAxis, ...]  # always three
