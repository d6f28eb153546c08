"""A checked window, as _core/problem.pxd has it."""

import math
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

    def phases(self) -> dict[str, int]:
        """The fields of PHASES, in arguments.py."""
        common = math.gcd(self.stride, self.dilation)
        tap_period = self.stride // common
        inverse = pow(self.dilation // common, -1, tap_period) or 1
        periods = dict(period=self.stride, common=common, tap_period=tap_period, inverse=inverse)
        return dict(periods, kernel=self.kernel, dilation=self.dilation, lead=self.before)


class Border(NamedTuple):
    mode: int
    before: tuple[int, ...]


class Geometry(NamedTuple):
    groups: int
    axes: tuple[WindowAxis, ...]  # always three
    border: Border | None = None  # with one, the axes are those of the padded image
